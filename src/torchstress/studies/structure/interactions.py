"""Chains of transforms, each set against the sum of its steps."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchstress.core import stats
from torchstress.core.fields import Array, Axis
from torchstress.core.result import Result
from torchstress.core.sections import Section, Table

_SIGNIFICANCE = 0.05
_SMALLEST_EXCESS = 0.01
_SHOWN = 12


class InteractionResult(Result):
    """Per-sample arrays are `[chain, N]`. A step draws the same randomness in a chain as alone."""

    kind = "probing.interactions"
    title = "Interactions of transforms"

    chains = Axis[str](key="chain")
    """The chains' names."""
    omega = Array()
    """`[chain, N]`: the distance between the outputs on the clean and the transformed sample."""
    sum_of_parts = Array()
    """The omegas of each chain's steps, taken alone and added."""

    @property
    def excess(self) -> Tensor:
        """`[chain]`: by how much mean omega exceeds the sum of the parts."""
        return (self.omega - self.sum_of_parts).mean(1)

    @cached_property
    def p_values(self) -> list[float]:
        """Of a paired one-sided t-test for excess above 0, with Holm's adjustment over the chains."""
        from scipy.stats import t

        excess, n = self.omega - self.sum_of_parts, self.omega.shape[1]
        if n < 2:
            return [1.0] * len(excess)
        score = (excess.mean(1) * math.sqrt(n) / excess.std(1)).nan_to_num(0.0)
        # With little spread t is overconfident: m samples all point one way by chance once in 2^m.
        by_chance = 0.5 ** (excess != 0).sum(1).double()
        return stats.holm(torch.as_tensor(t.sf(score.numpy(), n - 1)).maximum(by_chance).tolist())

    @property
    def superlinear(self) -> list[str]:
        """The chains worse than the sum of their parts by over 1% and at p < 0.05, the largest excess first."""
        return list(dict.fromkeys(row["chain"] for row in self._ranked() if row["superlinear"]))

    def rows(self) -> list[dict[str, Any]]:
        low, high = stats.mean_interval(self.omega - self.sum_of_parts)
        columns = {
            "omega": self.omega.mean(1),
            "sum_of_parts": self.sum_of_parts.mean(1),
            "excess": self.excess,
            "excess_low": low,
            "excess_high": high,
            **({"accuracy": stats.share(self.arrays["correct"])} if "correct" in self.arrays else {}),
        }
        rows = []
        for index, (chain, p_value) in enumerate(zip(self.chains, self.p_values, strict=True)):
            row = {name: float(values[index]) for name, values in columns.items()}
            worse = p_value < _SIGNIFICANCE and row["excess"] > _SMALLEST_EXCESS * row["sum_of_parts"]
            rows.append({"chain": chain, **row, "p_value": p_value, "superlinear": worse})
        return rows

    def _ranked(self) -> list[dict[str, Any]]:
        return sorted(self.rows(), key=lambda row: (not row["superlinear"], -row["excess"]))

    def verdict(self) -> list[str]:
        if not (worse := self.superlinear):
            return [f"None of the {len(self.chains)} chains is significantly worse than the sum of its steps."]
        top = self._ranked()[0]
        return [
            f"Worse than the sum of their steps: {len(worse)} of {len(self.chains)} chains. Most so is "
            f"{top['chain']}, with omega {top['omega']:.3g} against {top['sum_of_parts']:.3g}."
        ]

    def sections(self) -> list[Section]:
        rows = [
            [
                row["chain"],
                f"{row['omega']:.3g}",
                f"{row['sum_of_parts']:.3g}",
                f"{row['excess']:+.3g} ({row['excess_low']:+.3g} to {row['excess_high']:+.3g})",
                f"{row['p_value']:.2g}",
                "yes" if row["superlinear"] else "no",
            ]
            for row in self._ranked()[: max(_SHOWN, len(self.superlinear))]
        ]
        caption = f"The {len(rows)} of {len(self.chains)} chains that most exceed their steps; p is Holm-adjusted."
        columns = ["chain", "omega", "sum of parts", "excess (95%)", "p", "worse together"]
        return [Section("Interactions", [Table(columns, rows, caption)])]
