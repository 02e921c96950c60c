"""Whether a model's robustness figures can be trusted."""
