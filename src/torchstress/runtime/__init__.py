"""Running models: batching, devices, data streams, checkpoints, processes and cost."""
