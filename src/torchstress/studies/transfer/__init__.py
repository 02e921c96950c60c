"""Examples that are made on one model and shown to the others."""
