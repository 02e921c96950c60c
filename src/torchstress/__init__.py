"""A PyTorch-native robustness harness: a number is right and reproducible, or it is refused with the reason."""

import lazy_loader

# The names stand in __init__.pyi. Each is imported on first use, so that `torchstress --help` does not wait for torch.
__getattr__, __dir__, _NAMES = lazy_loader.attach_stub(__name__, __file__)
# A star import leaves out the fields' packages, which are slow to import or need extras.
__all__ = [name for name in _NAMES if name not in ("audio", "params", "rl", "security")]
