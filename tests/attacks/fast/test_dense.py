"""`fast` on segmenters."""

import pytest
import torch
from torch import nn

from tests.support.card import sealed_card
from tests.support.tasks import segmenter
from torchstress import attacks
from torchstress.attacks.fast.dense import DenseSchedule, _PixelAscent
from torchstress.attacks.problem import Problem
from torchstress.core.errors import InputError
from torchstress.tasks import Segmentation

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.core.errors.TorchstressWarning")


def accuracy(logits, y):
    return Segmentation().metric("pixel_accuracy", Segmentation().statistics(logits, y), y)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_it_finds_every_pixel_that_a_linear_model_can_lose_whatever_the_scale_of_the_logits(scale):
    x = 0.2 + 0.6 * torch.rand(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    weights = torch.tensor([1.0, -2.0, 1.0])[:, None, None]

    def model(x):
        return scale * (x * weights).sum(1, keepdim=True)

    margin, eps = model(x)[:, 0] / scale, 0.06
    y = (margin > 0).long()
    result = attacks.build("fast", eps=eps)(model, x, y, task="segmentation")
    assert accuracy(result.logits, y) == pytest.approx(float((margin.abs() > 4 * eps).float().mean()), abs=0.005)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.02), ("L2", 0.4)])
def test_it_beats_pgd_for_a_tenth_of_seas_passes(norm, eps):
    model, x, y = segmenter()
    fast, pgd = (attacks.build(name, eps=eps, norm=norm)(model, x, y, task="segmentation") for name in ("fast", "pgd"))
    assert accuracy(fast.logits, y) < accuracy(pgd.logits, y)
    assert fast.size.max() <= eps * 1.0001
    assert fast.passes.total <= 180 * len(x)


def test_a_final_softmax_does_not_weaken_it():
    model, x, y = segmenter()
    y = model(x).argmax(1)
    sharp = nn.Sequential(model, nn.Softmax(1))
    plain, squashed = (
        attacks.build("fast", eps=0.02, effort=0.3)(m, x, y, task="segmentation") for m in (model, sharp)
    )
    assert accuracy(squashed.logits, y) == pytest.approx(accuracy(plain.logits, y), abs=0.02)


def test_sparse_norms_are_refused():
    with pytest.raises(InputError, match="not in L1"):
        attacks.build("fast", norm="L1")(*segmenter(), task="segmentation")


def test_a_step_and_the_statistics_never_wait_for_the_device():
    with sealed_card() as device:
        x, y = torch.zeros(2, 3, 8, 8, device=device), torch.zeros(2, 10, 12, dtype=torch.int16, device=device)
        task, eps, row = Segmentation(), x.new_ones(2), torch.arange(2, device=device)
        method = _PixelAscent(Problem(x, y, eps, row, x, task=task), task, DenseSchedule(), 5)
        state = {"row": row, "step": row, "point": x, "best": x, "velocity": x, "top": eps, "largest": eps}
        assert method.update(state, x, method.objective(state, x))["point"].shape == x.shape
        moved = task.moved(y, torch.zeros(2, 3, 3, device=device), (8, 8))
        assert task.statistics(x, moved)["pixels"].shape == (2, 3, 3)
