"""The studies that serve any task and any kind of input."""
