"""A sweep in a few sentences."""

from decimal import ROUND_UP, Context

import torch

from torchstress.core.findings import inaccuracy
from torchstress.core.text import eps_text, percent
from torchstress.studies.sweep.breakdown import SweepBreakdown
from torchstress.studies.sweep.metrics import metric_text


def radius_text(eps: float, norm: str) -> str:
    """A measured radius, rounded up to two digits so that it still suffices; in Linf, in 255ths."""
    scale, unit = (255, "/255") if norm == "Linf" else (1, "")
    return f"{float(Context(2, ROUND_UP).create_decimal(f'{scale * eps:.6g}')):g}{unit}"


class SweepVerdict(SweepBreakdown):
    """The part of `SweepResult` that words its verdict."""

    def _metric_verdict(self) -> str:
        name, (attacked, alone, clean) = self.metrics[0], self._leading()
        values = alone if self._leads_without_attack else attacked
        badness = values if name in self.metadata["errors"] else -values
        t, i = divmod(int(badness.nan_to_num(-torch.inf).argmax()), values.shape[1])
        first, worst = (metric_text(v, is_fraction=self.is_fraction(name)) for v in (clean, float(values[t, i])))
        opening = f"The {self._label} of {self.model_name} is {first} on {self.n_samples:,} clean samples."
        return f"{opening} Its worst is {worst}, under {self._leading_condition(t, i)}."

    def verdict(self) -> list[str]:
        summaries = [] if inaccuracy(self.model_name, self.findings) else self._corruption_summaries()
        return [
            *self._grid_verdict(),
            *self._attack_verdict(),
            *(summary.verdict(self.model_name) for summary in summaries),
        ]

    def _grid_verdict(self) -> list[str]:
        if self.metrics[0] != "accuracy":
            return [self._metric_verdict(), *inaccuracy(self.model_name, self.findings)]
        attacked, alone, clean = self._leading()
        accuracy = alone if self._leads_without_attack else attacked
        opening = f"{self.model_name} is right on {percent(clean)} of {self.n_samples:,} clean samples"
        if self.measure == "agreement":
            t, i = divmod(int(accuracy.argmin()), accuracy.shape[1])
            return [
                f"The {self.n_samples:,} samples have no labels, so figures are agreement with the clean prediction "
                f"of {self.model_name}, which may itself be wrong. The lowest is {percent(float(accuracy[t, i]))}, "
                f"under {self._leading_condition(t, i)}.",
                *inaccuracy(self.model_name, self.findings),
            ]
        if clean == 0:
            return [f"{opening}. Check that the labels and the preprocessing are those it was trained with."]
        if doubt := inaccuracy(self.model_name, self.findings):
            return [f"{opening}.", *doubt]
        cells = [
            (level, float(accuracy[t, i]), t, i)
            for t in range(len(accuracy))
            for i, level in enumerate(self.intensities)
        ]
        if halved := [cell for cell in cells if cell[1] <= clean / 2]:
            _, left, t, i = min(halved)
            said = f"{opening}. It first loses half of that under {self._leading_condition(t, i)}, where "
            before = float(alone[t, i])
            blame = (
                f" ({percent(before)} without the attack)" if before != left and self.transforms[t] != "none" else ""
            )
            return [f"{said}{percent(left)} is left{blame}."]
        _, left, t, i = min(cells, key=lambda cell: cell[1])
        worst = f"Its worst is {percent(left)}, under {self._leading_condition(t, i)}."
        scope = "under the transforms alone" if self._leads_without_attack else "throughout"
        return [f"{opening}, and keeps over half of that {scope}. {worst}"]

    def _attack_verdict(self) -> list[str]:
        """What the attack does to a model that it flattens, apart from any transform."""
        if inaccuracy(self.model_name, self.findings) or not (self._leads_without_attack or self.breaking_eps):
            return []
        norm, radii = self.metadata["norm"], self.metadata["eps"]
        smallest = min(eps for eps in radii if eps > 0)
        left = percent(float(self._leading()[0][:, radii.index(smallest)].max()))
        said = (
            f"{self.model_name} does not withstand the {self.metadata['attack']} attack: the smallest eps here, "
            f"{eps_text(smallest, norm)} in {norm}, leaves {left}"
            f"{' at most, whatever the transform' if len(self.transforms) > 1 else ''}."
        )
        if self.breaking_eps is not None:
            count = int((self.arrays["breaking_radius"] > 0).sum())
            said += (
                f" With no transform, eps {radius_text(self.breaking_eps, norm)} already fools it on half of "
                f"{count:,} samples that it gets right."
            )
        return [said]

    @property
    def _leads_without_attack(self) -> bool:
        """Whether the report puts the transforms alone first, since the attack hides what they do."""
        return self.is_flattened and self._has_transforms

    def _leading_condition(self, transform: int, column: int) -> str:
        if not self._leads_without_attack:
            return self._condition(transform, column)
        name, level = self.transforms[transform], self.intensities[column]
        return "no perturbation" if name == "none" or level == 0 else f"{name} at intensity {level:g} with no attack"

    def _condition(self, transform: int, column: int) -> str:
        name, eps = self.transforms[transform], self.metadata["eps"][column]
        level = self.intensities[column]
        environment = [] if name == "none" or level == 0 else [f"{name} at intensity {level:g}"]
        attack = [f"the {self.metadata['attack']} attack at eps {eps_text(eps, self.metadata['norm'])}"] if eps else []
        return " with ".join(environment + attack) or "no perturbation"
