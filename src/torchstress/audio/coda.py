"""The semantic distance between sperm whale coda types."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from torchstress.core.checks import as_number
from torchstress.core.distances.label_distances import AnswerDistance
from torchstress.core.errors import InputError
from torchstress.core.findings import Finding

CODA_FEATURE_WEIGHTS: Mapping[str, float] = MappingProxyType(
    {"rhythm": 1.0, "tempo": 0.7, "rubato": 0.4, "ornamentation": 0.2}
)
_UNDESCRIBED = 0.75


class CodaSemanticDistance(AnswerDistance):
    """0.5 for any change of answer, plus half the weighted fraction of the features that differ.

    Args:
        feature_weights: The weight of each feature. By default `CODA_FEATURE_WEIGHTS`.
        coda_features: The features of each answer. A change to or from an answer that is not listed counts 0.75.

    Examples:
        >>> features = {"5R1": {"rhythm": "even", "tempo": 1}, "1+1+3": {"rhythm": "uneven", "tempo": 1}}
        >>> round(CodaSemanticDistance(coda_features=features).distance("5R1", "1+1+3"), 4)
        0.7174
    """

    name = "coda semantic"

    def __init__(
        self,
        feature_weights: Mapping[str, float] | None = None,
        coda_features: Mapping[Any, Mapping[str, Any]] | None = None,
    ) -> None:
        weights = feature_weights or CODA_FEATURE_WEIGHTS
        self.weights = {name: as_number(weight, f"The weight of {name}") for name, weight in weights.items()}
        if not any(self.weights.values()):
            raise InputError("Every feature weight is 0. Give at least one that is positive.")
        self.coda_features = dict(coda_features or {})
        if not all(isinstance(features, Mapping) for features in self.coda_features.values()):
            raise InputError("coda_features maps each answer to a dict, as in {'5R1': {'rhythm': 'R', 'tempo': 1}}.")
        described = {name for features in self.coda_features.values() for name in features}
        if described and not described & set(self.weights):
            raise InputError(f"None of the features {sorted(described)} has a weight. Pass feature_weights for them.")
        self._features = self._by_answer(list(self.coda_features.items()))

    def between(self, first: str, second: str) -> float:
        if first not in self._features or second not in self._features:
            return _UNDESCRIBED
        one, other = self._features[first], self._features[second]
        differing = sum(weight for name, weight in self.weights.items() if one.get(name) != other.get(name))
        return 0.5 + 0.5 * differing / sum(self.weights.values())


def undescribed(distance: CodaSemanticDistance, answers: Iterable[str]) -> list[Finding]:
    strays = sorted({answer for answer in answers if distance.canonical(answer) not in distance._features})
    if not (distance.coda_features and strays):
        return []
    evidence = f"coda_features lacks the answers {strays[:5]}, so any change from them counts 0.75."
    return [Finding("undescribed-answers", evidence, "Describe them, or pass class_names if the model returns scores.")]
