import copy

import pytest
import torch
from scipy import stats
from torch import nn

import torchstress as ts
from tests.support.card import sealed_card
from tests.support.models import images, small_cnn
from tests.support.training import assert_same_state
from torchstress.training import Augment, step_key
from torchstress.transforms import GaussianNoise, Transform, get_all_perturbations


def test_noise_is_fresh_for_each_step_row_and_rank_and_repeats_on_resuming():
    x = torch.full((2, 1, 64, 64), 0.5)
    batches = [(x, 0), (x, 1), (x + 0.01, 0)]
    noise = torch.cat([GaussianNoise()(batch, 1.0, key=step_key(batch, step)) - batch for batch, step in batches])
    assert (torch.corrcoef(noise.flatten(1)) - torch.eye(6)).abs().max() < 0.06
    state = torch.get_rng_state()
    assert torch.equal(step_key(x, 1), step_key(x, 1))
    assert not torch.equal(step_key(x, 1), step_key(x, 1, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


def test_without_a_step_it_follows_manual_seed():
    x, augment = images(), Augment().eval()
    torch.manual_seed(0)
    first, second = augment(x), augment(x)
    torch.manual_seed(0)
    assert torch.equal(augment(x), first)
    assert not torch.equal(first, second)


class Stamp(Transform):
    """Writes its level into one column."""

    def __init__(self, column):
        super().__init__()
        self.column = column

    def perturb(self, x, level, key):
        return x + level[:, None] * (torch.arange(x.shape[1]) == self.column)


@pytest.mark.parametrize("rows", [1, 8])
def test_each_row_stays_in_place_and_gets_one_transform_at_a_uniform_intensity(rows):
    augment = Augment([Stamp(0), Stamp(1), Stamp(2)], max_intensity=0.5, p=0.75)
    x = torch.zeros(rows, 4)
    x[:, 3] = torch.arange(rows)
    out = torch.stack([augment(x, step) for step in range(300)])
    assert (out[..., 3] == x[:, 3]).all()
    levels = out[..., :3]
    assert (levels > 0).sum(2).max() == 1
    assert ((levels > 0).float().mean(0) - 0.25).abs().max() < 0.09
    assert stats.kstest(levels[levels > 0].numpy(), stats.uniform(0, 0.5).cdf).pvalue > 0.001


def test_it_is_differentiable_and_never_waits_for_the_device():
    augment, x = Augment(get_all_perturbations()), images(26).requires_grad_()
    augment(x, 0).sum().backward()
    assert x.grad.isfinite().all()
    assert x.grad.flatten(1).abs().amax(1).min() > 0
    with sealed_card(augment) as device:
        assert augment(torch.rand(26, 3, 12, 12, device=device), 0).device == device


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Augment(max_intensity=2), "max_intensity"),
        (lambda: Augment()(torch.zeros(2, 3, 4, 4, dtype=torch.uint8)), "255"),
        (lambda: Augment()(torch.zeros(3, 4, 4)), r"\[B, C, H, W\]"),
        (lambda: step_key(images(), 0.5), "whole number"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ts.InputError, match=message):
        call()


def test_an_attack_for_training_moves_every_row_afresh_and_leaves_the_model_alone():
    model, x, y = small_cnn().train(), images(), torch.arange(24) % 10
    twin, attack = copy.deepcopy(model), ts.attacks.PGD(4 / 255, steps=2, early_stop=False)
    with torch.autocast("cpu", torch.bfloat16):
        first, again, second = (attack(model, x, y, key=step_key(x, step)).x_adv for step in (0, 0, 1))
    assert torch.equal(first, again)
    assert (first != second).flatten(1).any(1).all()
    assert not first.requires_grad
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same_state(model, twin)


def test_adversarial_training_learns_to_ignore_features_that_an_attacker_controls():
    """One sturdy feature is right 90% of the time; 30 faint ones are always right, but smaller than eps."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(512) % 2
    sign = 2.0 * y[:, None] - 1
    sturdy = torch.where(torch.rand(512, 1, generator=generator) < 0.9, sign, -sign)
    x = torch.cat([sturdy, 0.1 * sign + 0.05 * torch.randn(512, 30, generator=generator)], 1)
    monitor = ts.RobustnessMonitor(x[256:], y[256:], attack=ts.attacks.PGD(0.3, bounds=None))
    attack, robust = ts.attacks.PGD(0.3, steps=3, step_size=0.75, early_stop=False, bounds=None), []
    for adversarial in (False, True):
        torch.manual_seed(0)
        model = nn.Linear(31, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for step in range(80):
            batch = attack(model, x[:256], y[:256], key=step_key(x[:256], step)).x_adv if adversarial else x[:256]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), y[:256]).backward()
            optimizer.step()
        robust.append(monitor(model)["robustness/pgd"])
    assert robust[0] < 0.1
    assert robust[1] > 0.8
