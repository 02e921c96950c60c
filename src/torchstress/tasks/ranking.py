"""Scores as keys for sorting."""

import torch
from torch import Tensor


def falling(scores: Tensor) -> Tensor:
    """Integers from 0 to 2**32 - 1 that rise as float32 `scores` fall. They can be joined with others for one sort."""
    bits = (scores + 0.0).view(torch.int32)  # adding turns -0.0 into 0.0
    return 0x7FFFFFFF - (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
