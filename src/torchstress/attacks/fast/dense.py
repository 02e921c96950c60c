"""`fast` for segmentation: one trajectory on a smooth count of the wrong pixels, which sharpens as it goes.

SEA (Croce et al., 2024) spends its runs on losses that each stop pushing pixels that are already wrong. Here one loss
does that, and later gives up on pixels that are out of reach: an arctangent of each pixel's margin, whose width is a
shrinking fraction of how far the attack has moved the margins. So it does not depend on the scale of the logits.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchstress.attacks.problem import Problem, Search
from torchstress.attacks.search.ascent import gradient_findings
from torchstress.attacks.search.runner import run
from torchstress.attacks.search.step import Method, State
from torchstress.core.rows import along, choose
from torchstress.runtime.engine import Engine
from torchstress.tasks import maps
from torchstress.tasks.segmentation import Segmentation, best_classes, class_counts, is_labelled, pixel_logits

_TINY = 1e-30


@dataclass(frozen=True)
class DenseSchedule:
    steps: int = 85
    momentum: float = 0.8
    first_radius: float = 2.0
    """In units of eps. It shrinks to 1 over the first half of the steps, as in SEA."""
    last_width: float = 0.05
    """Of the smooth count, as a fraction of the margins' mean rise. It starts at 1."""
    iou_weight: float = 0.3
    """The part of the loss that is the image's mIoU. Its pixel accuracy is the rest."""
    first_pull: float = 0.2
    """The weight of a class-balanced pull on all pixels that are still right, however far they are from changing."""
    pull_until: float = 0.7

    def count(self, effort: float) -> int:
        return max(2, round(self.steps * effort))


class _PixelAscent(Method):
    scores_last_point = True

    def __init__(self, problem: Problem, task: Segmentation, schedule: DenseSchedule, steps: int) -> None:
        self.problem, self.ignore, self.schedule, self.steps = problem, task.ignore, schedule, steps
        self.clean = maps.in_pieces(lambda outputs, y: _margins(outputs, y)[0], problem.logits, problem.y)

    def _progress(self, step: Tensor) -> Tensor:
        return (step.to(self.problem.x.dtype) / self.steps).clamp_max(1)

    def _radius(self, step: Tensor) -> Tensor:
        """In units of eps."""
        return 1 + (self.schedule.first_radius - 1) * (1 - 2 * self._progress(step)).clamp_min(0)

    def objective(self, state: State, outputs: Tensor) -> tuple[Tensor, ...]:
        schedule, y, clean = self.schedule, self.problem.y[state["row"]], self.clean[state["row"]]
        (margins, labels, rivals), labelled = _margins(outputs, y), is_labelled(y, self.ignore).flatten(1)
        is_wrong, n_classes = (margins > 0) & labelled, max(2, outputs.shape[1])
        size, lost, gained = (
            class_counts(*part, n_classes).to(margins.dtype)
            for part in ((labels, labelled), (labels, is_wrong), (rivals, is_wrong))
        )
        total, union = size.sum(1, keepdim=True).clamp_min(1), (size + gained).clamp_min(1)
        iou, share = (size - lost) / union, 1 / (size > 0).sum(1, keepdim=True).clamp_min(1)
        # What one more wrong pixel takes from the IoU of its own class, and from that of the class that it turns to.
        cost = share * ((1 / union).gather(1, labels) + (iou / union).gather(1, rivals))
        weights = (1 - schedule.iou_weight) / total + schedule.iou_weight * cost

        # Nothing has moved at first, so the clean margins set the scale.
        rise = ((margins.detach() - clean).abs() * labelled).sum(1)
        rise = rise.maximum((clean.abs() * labelled).sum(1) * 0.5 ** (state["step"] + 1))[:, None] / total
        progress = self._progress(state["step"])[:, None]
        z = margins / (rise * schedule.last_width**progress).clamp_min(_TINY)
        pull = schedule.first_pull * (1 - progress / schedule.pull_until).clamp_min(0) * share / size.clamp_min(1)
        value = weights * z.atan() / math.pi + pull.gather(1, labels) * torch.nn.functional.logsigmoid(z)
        damage = (1 - schedule.iou_weight) * lost / total - schedule.iou_weight * share * iou
        return (value * labelled).sum(1), damage.sum(1)

    def update(self, state: State, gradient: Tensor | None, scores: tuple[Tensor, ...]) -> State:
        x, threat, point, step = self.problem.x, self.problem.threat, state["point"], state["step"]
        damage = scores[1].to(x.dtype).masked_fill((self._radius(step) > 1) & (step > 0), -torch.inf)
        # NaN wins, so that the caller's re-check meets the point at which the model failed.
        damage = damage.masked_fill(scores[0].isnan(), torch.inf)
        kept = {"best": choose(damage >= state["top"], point, state["best"]), "top": damage.maximum(state["top"])}
        if gradient is None:
            return kept
        finite = gradient.nan_to_num(0.0, 0.0, 0.0)
        unit = finite / along(finite.flatten(1).abs().mean(1).clamp_min(_TINY), x)
        velocity, radius = torch.lerp(unit, state["velocity"], self.schedule.momentum), self._radius(step + 1)
        size = self.problem.eps * radius * (1 + (math.pi * self._progress(step)).cos()) / 2
        direction = threat.direction(threat.ball.free_gradient(velocity, point, threat.bounds))
        return kept | {
            "point": threat.project(x, torch.addcmul(point, direction, along(size, x)), self.problem.eps * radius),
            "velocity": velocity,
            "largest": state["largest"].maximum(gradient.flatten(1).abs().amax(1)),
        }


def _margins(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[B, pixels]` each: the best wrong logit less the true one, the true class, and that wrong class."""
    logits, labels = pixel_logits(outputs, y)
    rivals = best_classes(logits.detach().scatter(1, labels, -torch.inf))
    wrong, true = logits.gather(1, torch.cat([rivals, labels], 1)).unbind(1)
    return (wrong - true).flatten(1), labels.flatten(1), rivals.flatten(1)


def search_pixels(engine: Engine, problem: Problem, schedule: DenseSchedule, effort: float) -> Search:
    """Each image's point with the most wrong pixels, where those of small objects count for more."""
    assert isinstance(problem.task, Segmentation)
    x, steps = problem.x, schedule.count(effort)
    state = {
        "row": torch.arange(len(x), device=x.device),
        "point": x,
        "best": x,
        "velocity": torch.zeros_like(x),
        "top": x.new_full((len(x),), -torch.inf),
        "largest": x.new_zeros(len(x)),
    }
    state = run(engine, _PixelAscent(problem, problem.task, schedule, steps), state, steps, early_stop=False)
    is_scored = is_labelled(problem.y, problem.task.ignore).flatten(1).any(1)
    return Search(state["best"], gradient_findings((state["largest"] == 0) & is_scored, ~state["largest"].isfinite()))
