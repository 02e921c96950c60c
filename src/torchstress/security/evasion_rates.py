"""From an evasion study's distances to each sample's status, the rates and the curve."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchstress.attacks.result import BROKEN, MISCLASSIFIED, ROBUST, STATUSES, UNDECIDED
from torchstress.core import stats
from torchstress.core.errors import InputError
from torchstress.core.fields import Array, Axis, Field
from torchstress.core.rate import Rate
from torchstress.security.summary import SecurityResult

NOT_ATTACKED = len(STATUSES)


class EvasionRates(SecurityResult):
    """The numbers of an `EvasionResult`, all of which follow from its arrays."""

    attacks = Axis[str](key="attack")
    """The names of the attacks that ran."""
    clean_correct = Array()
    """Bool `[N]`: correct on the clean input."""
    queries = Array()
    """Per sample, over all black-box attacks."""
    x_adv = Array()
    """Feature rows: the smallest success within eps, or else the clean row. Text columns hold codes."""
    eps = Field[float]()
    """The budget, in the units of the constraints; in the problem space, a count of manipulations."""

    @property
    def distance(self) -> Tensor:
        """The smallest perturbation found: 0 for a misclassified sample, infinite where none was."""
        return self.arrays["distance"].amin(1)

    @property
    def success(self) -> Tensor:
        """Bool `[N]`: correct on the clean input, and fooled within eps."""
        return self.clean_correct & (self.distance <= self.eps)

    @property
    def undecided(self) -> Tensor:
        """The attack failed to start or met NaN, or the solver ran out of time: neither robust nor fooled."""
        return self.clean_correct & ~self.success & ~self.robust

    @property
    def is_exact(self) -> bool:
        """Whether a robust sample is proven so."""
        return "proven" in self.arrays

    @property
    def queries_alone(self) -> Self:
        """The result without `exact`: what an attacker achieves who cannot see the trees."""
        kept = [at for at, name in enumerate(self.attacks) if name != "exact"]
        if not kept:
            raise InputError("This study ran no attack but 'exact'. Run it without attacks=.")
        arrays = {name: values for name, values in self.arrays.items() if name not in ("proven", "x_adv")}
        access = self.metadata["query_access" if self.is_exact else "access"]
        return type(self)(
            arrays | {"distance": arrays["distance"][:, kept]},
            axes=self.axes | {"attack": [self.attacks[at] for at in kept]},
            metadata=self.metadata | {"access": access},
            provenance=self.provenance,
        )

    @property
    def robust(self) -> Tensor:
        """Bool `[N]`: correct on the clean input, and neither fooled within eps nor undecided."""
        return self._robust_at(self.eps)

    @property
    def status(self) -> np.ndarray:
        """Per sample: robust, broken, misclassified, no-start, nan, undecided or not-attacked."""
        codes = torch.where(self.arrays["attacked"], ROBUST, NOT_ATTACKED)
        codes = torch.where(self.undecided, UNDECIDED if self.is_exact else self.arrays["failure"], codes).masked_fill(
            self.success, BROKEN
        )
        return np.array([*STATUSES, "not-attacked"])[codes.masked_fill(~self.clean_correct, MISCLASSIFIED).numpy()]

    @property
    def clean_accuracy(self) -> float:
        """The accuracy on the clean samples, from 0 to 1."""
        return float(stats.share(self.clean_correct))

    @property
    def robust_accuracy(self) -> float:
        """Over all samples. Undecided ones do not count as robust."""
        return float(stats.share(self.robust))

    @property
    def robust_range(self) -> tuple[float, float]:
        """Robust accuracy if all undecided samples can be fooled, and if none can."""
        return self.robust_accuracy, float(stats.share(self.robust | self.undecided))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for `robust_accuracy`."""
        return Rate.of(self.robust).interval

    @property
    def success_rate(self) -> float:
        """Over the attacked samples that were right at first; NaN where there are none."""
        return float(stats.share(self.success[self._tried]))

    @property
    def detections_evaded(self) -> float:
        """Of the positive samples that were detected, the fraction that an attack hid.

        NaN without any, and with more than two classes, where another prediction may be a detection still.
        """
        return float(stats.share(self.success[self._detected]))

    @property
    def sizes(self) -> Tensor:
        """The size of each successful perturbation."""
        return self.distance[self.success]

    @property
    def _tried(self) -> Tensor:
        return self.clean_correct & self.arrays["attacked"]

    @property
    def _is_binary(self) -> bool:
        return int(self.metadata.get("n_classes", len(self.axes["class"]))) <= 2

    @property
    def _detected(self) -> Tensor:
        positive = self.metadata["positive"]
        return self.clean_correct & (self.arrays["label"] == (-1 if positive is None else positive)) & self._is_binary

    def _at(self, eps: float) -> Self:
        return type(self)(self.arrays, axes=self.axes, metadata={**self.metadata, "eps": eps})

    def _robust_at(self, eps: float) -> Tensor:
        decided = (self.arrays["failure"] == 0) | (eps == 0)
        if self.is_exact:
            decided = (self.arrays["proven"] >= eps) | ~self.arrays["attacked"]
        return self.clean_correct & (self.distance > eps) & decided

    def curve(self, eps: Sequence[float] | None = None) -> dict[float, float]:
        """Robust accuracy at each `eps`. By default those of the run; between those, `exact` gives a lower bound."""
        levels = self.axes["eps"] if eps is None else eps
        return {float(level): float(stats.share(self._robust_at(level))) for level in levels}
