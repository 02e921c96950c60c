"""Several models under one sweep."""
