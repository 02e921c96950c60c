"""Models and data from names and files. Nothing here unpickles code."""

from torchstress.loading.data import load_data
from torchstress.loading.data.folders import ImageFolder
from torchstress.loading.images import Preprocess
from torchstress.loading.models import load_model
from torchstress.loading.normalized import Normalized
from torchstress.loading.weights import load_weights

__all__ = ["ImageFolder", "Normalized", "Preprocess", "load_data", "load_model", "load_weights"]
