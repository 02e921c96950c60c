"""Sweeps as sentences, tables, plots and frames. A result calls these, and they only read it."""
