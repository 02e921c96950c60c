"""Whether a classifier's clean predictions are any better than guessing. What is not accurate cannot be robust."""

import torch
from torch import Tensor

from torchstress.core.findings import Finding
from torchstress.core.stats import binomial_cdf
from torchstress.core.text import percent

FEWEST_SAMPLES, _FEWEST_OTHERS = 5, 4
_SIGNIFICANCE = 0.005
_LEAST_SHOWN = 0.0005  # less would be printed as 0.0%
_MEND = (
    "Unless it is still early in training, check that the weights were loaded, that the inputs are scaled and "
    "normalised as in training, and that the labels follow the model's order of classes."
)


def chance_findings(prediction: Tensor, y: Tensor) -> list[Finding]:
    """From predicted and true classes `[N]`. Few samples, or few of a class, raise nothing for lack of evidence."""
    prediction, y, n = prediction.cpu().long(), y.cpu(), len(y)
    right = int((prediction == y).sum())
    if n < FEWEST_SAMPLES:
        return []
    if n - right >= _FEWEST_OTHERS and bool((prediction == prediction[0]).all()):
        evidence = (
            f"The model gives all {n:,} samples class {int(prediction[0])}, though {n - right:,} have another label. "
            "What ignores its input only looks robust."
        )
        return [Finding("constant-prediction", evidence, f"{_MEND} For a single probability p, return [1 - p, p].")]
    recall, chance, effective = _balanced(prediction, y)
    if right and not _like_guessing(recall, chance, effective):
        return []
    evidence = f"The model is right on {right:,} of {n:,} clean samples."
    if not bool(torch.isin(prediction, y).any()):
        evidence += " It never answers with a class that the labels hold."
    elif right:
        guessing = f", and guessing gives {percent(chance)}" if chance >= _LEAST_SHOWN else ""
        evidence += f" Averaged over the classes that is {percent(recall)}{guessing}."
    return [Finding("chance-level", f"{evidence} With so little to lose, it only looks robust.", _MEND)]


def may_be_guessing(prediction: Tensor, y: Tensor) -> bool:
    """Whether more samples than these could show that it is."""
    recall, chance, _ = _balanced(prediction.cpu(), y.cpu())
    return recall < (1 + chance) / 2 or bool((prediction == prediction[0]).all())


def _like_guessing(recall: float, chance: float, n: float) -> bool:
    """Clearly under halfway from chance to perfect, and either close to chance or not clearly above it."""
    halfway = (1 + chance) / 2
    if recall >= halfway or binomial_cdf(recall * n, n, halfway) >= _SIGNIFICANCE:
        return False
    return recall <= chance + 0.1 * (1 - chance) or binomial_cdf(recall * n - 1, n, chance) < 0.95


def _balanced(prediction: Tensor, y: Tensor) -> tuple[float, float, float]:
    """The mean recall, what the same predictions would score if shuffled, and how many samples that mean is worth.

    Plain accuracy would pass a model that follows the majority, and fail a good one on samples of mostly one class.
    """
    classes, index, counts = y.unique(return_inverse=True, return_counts=True)
    weights = 1 / (counts[index].double() * len(classes))
    present = torch.isin(prediction, classes)
    chance = float(weights[present].sum()) / len(classes) if len(classes) > 1 else 0.0
    return float(weights[prediction == y].sum()), chance, 1 / float(weights.square().sum())
