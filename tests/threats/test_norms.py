"""L1 and L0 against solvers and enumeration."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

import torchstress as ts
from tests.support.card import sealed_card
from torchstress.core import keys
from torchstress.threats.norms import NORMS

BOX = (0.0, 1.0)


def rows(*shape, dtype=torch.float64):
    draw = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    x = (1.4 * draw[0] - 0.2).clamp(0, 1)
    return x, x + 3 * (draw[1] - 0.5) * (draw[2] < 0.8)


@pytest.mark.parametrize("bounds", [BOX, None])
def test_l1_projection_solves_the_quadratic_program(bounds):
    x, candidate = rows(12, 6)
    eps = torch.linspace(0, 3, 12, dtype=x.dtype)
    found = NORMS["L1"].project(x, candidate, eps, bounds)
    for point, centre, wish, radius in zip(
        found.numpy(), x.numpy(), (candidate - x).numpy(), eps.tolist(), strict=True
    ):
        room = np.where(wish > 0, 1 - centre, centre) if bounds else np.full(6, 9.0)
        best = minimize(
            lambda size, wish=wish: ((size - abs(wish)) ** 2).sum(),
            np.zeros(6),
            jac=lambda size, wish=wish: 2 * (size - abs(wish)),
            bounds=np.stack([0 * room, room], 1),
            constraints={"type": "ineq", "fun": lambda size, radius=radius: radius - size.sum()},
            tol=1e-12,
        )
        np.testing.assert_allclose(point, centre + best.x * np.sign(wish), atol=1e-5)


def test_l1_steepest_point_solves_the_linear_program():
    x, other = rows(8, 7)
    gradient, eps = other - x, torch.linspace(0.1, 4, 8, dtype=x.dtype)
    found = NORMS["L1"].steepest_point(x, gradient, eps, BOX)
    assert ts.threats.Threat("L1").contains(x, found, eps).all()
    for point, centre, slope, radius in zip(found, x, gradient, eps, strict=True):
        room = torch.where(slope > 0, 1 - centre, centre)
        best = linprog(
            -slope.abs().numpy(), np.ones((1, 7)), [float(radius)], bounds=torch.stack([0 * room, room], 1).numpy()
        )
        assert float((point - centre) @ slope) == pytest.approx(-best.fun)


@pytest.mark.parametrize(("name", "places"), [("L0", (1, 2, 2)), ("L0-values", (2, 2, 2))])
def test_l0_projection_and_steepest_point_equal_enumeration(name, places):
    x, candidate = rows(10, 2, 2, 2)
    norm, eps, gradient = NORMS[name], torch.arange(10.0) % 5, candidate - x
    masks = torch.tensor(list(itertools.product([False, True], repeat=int(np.prod(places))))).view(-1, 1, *places)
    too_many = masks.flatten(1).sum(1, keepdim=True) > eps
    distances = (torch.where(masks, candidate.clamp(0, 1), x) - candidate).square().flatten(2).sum(2)
    gains = (masks * ((gradient > 0).double() - x) * gradient).flatten(2).sum(2)
    nearest, steepest = norm.project(x, candidate, eps, BOX), norm.steepest_point(x, gradient, eps, BOX)
    torch.testing.assert_close(
        (nearest - candidate).square().flatten(1).sum(1), distances.masked_fill(too_many, torch.inf).amin(0)
    )
    torch.testing.assert_close(((steepest - x) * gradient).flatten(1).sum(1), gains.masked_fill(too_many, 0).amax(0))
    assert (norm.size(nearest - x) <= eps).all()
    assert (norm.size(steepest - x) <= eps).all()


@pytest.mark.parametrize("name", ["L1", "L0", "L0-values"])
def test_in_float32_images_points_are_allowed_and_allowed_points_stay(name):
    x, candidate = rows(6, 3, 32, 32, dtype=torch.float32)
    threat, eps = ts.threats.Threat(name), torch.tensor([0.0, 1, 2, 12, 75, 500])
    for point in (threat.project(x, candidate, eps), threat.random_point(x, eps, keys.content_key(x))):
        assert threat.contains(x, point, eps).all()
        assert (threat.size(point - x) >= eps / 2).all()
        assert torch.equal(threat.project(x, point, eps + 1), point)
    assert threat.size(threat.direction(candidate - x)).tolist() == [1] * 6
    assert not threat.direction(0 * x).any()


@pytest.mark.parametrize("name", NORMS)
def test_no_norm_waits_for_the_device(name):
    with sealed_card() as device:
        x, eps, norm = torch.rand(2, 3, 4, 4, device=device), torch.rand(2, device=device), NORMS[name]
        points = [
            norm.project(x, x + norm.direction(x), eps, BOX),
            norm.steepest_point(x, x, eps, BOX),
            norm.random_point(x, eps, keys.content_key(x), BOX),
        ]
        assert all(point.shape == x.shape and point.device == device for point in points)


def test_a_fractional_l0_budget_is_refused():
    with pytest.raises(ts.InputError, match=r"eps is 1\.5, but L0 counts"):
        ts.threats.Threat("L0").check_eps(torch.tensor([1.0, 1.5, 3.0]))
