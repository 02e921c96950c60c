"""What a model's outputs mean: when a sample counts as right, what an attack raises, and which metrics follow."""

from torchstress.tasks.base import Task
from torchstress.tasks.classification import Classification as Classification
from torchstress.tasks.detection.task import Detection
from torchstress.tasks.embedding import Embedding as Embedding
from torchstress.tasks.multilabel import MultiLabel as MultiLabel
from torchstress.tasks.regression import Regression as Regression
from torchstress.tasks.segmentation import Segmentation as Segmentation

__all__ = ["Detection", "Task"]
