"""The structure probe: how a model's outputs respond to each transform, alone and in pairs."""
