"""A model over transforms x intensities, with or without an attack."""
