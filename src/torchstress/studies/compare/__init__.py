"""Paired comparisons of results and of checkpoints."""
