"""A PyTorch-native robustness harness: a number is right and reproducible, or it is refused with the reason."""

import lazy_loader

# The names stand in __init__.pyi. Each is imported on first use, so that `torchstress --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
