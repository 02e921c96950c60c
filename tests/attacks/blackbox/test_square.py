import pytest
import torch

from torchstress.attacks.blackbox.square import search_windows, square_search, stripes
from torchstress.attacks.problem import Problem
from torchstress.core import keys
from torchstress.runtime.engine import Engine
from torchstress.tasks.classification import margin
from torchstress.threats.threat import Threat


def case(shape, norm, slack):
    """A linear model without gradients, and rows whose eps is `slack` times their distance to its boundary."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(12, *shape, generator=generator, dtype=torch.float64)
    weight = torch.randn(x[0].numel(), generator=generator, dtype=torch.float64)

    def model(rows):
        score = rows.detach().flatten(1) @ weight
        return torch.stack([score, torch.zeros_like(score)], 1)

    eps = slack * model(x)[:, 0].abs() / weight.norm(p=1 if norm == "Linf" else 2)
    return Engine(model), Problem(x, model(x).argmax(1), eps, keys.content_key(x), model(x), threat=Threat(norm, None))


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("shape", [(1,), (20,), (4, 6), (3, 4, 7), (2, 2, 3, 3)])
def test_crosses_a_boundary_within_reach_and_stops_there(shape, norm):
    engine, problem = case(shape, norm, 1.6)
    found = square_search(engine, problem, 400)
    assert problem.threat.contains(problem.x, found, problem.eps).all()
    assert (engine.model(found).argmax(1) != problem.y).all()
    assert engine.passes.forward < 400 * len(problem)
    assert engine.passes.backward == 0


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_keeps_to_its_queries_and_ignores_the_other_rows(norm):
    engine, problem = case((3, 4, 7), norm, 0.9)
    found = square_search(engine, problem, 70)
    assert engine.passes.forward == 70 * len(problem)
    some = torch.tensor([7, 2])
    torch.testing.assert_close(square_search(engine, problem.take(some), 70), found[some])


def test_reports_the_margin_of_its_best_point_and_leaves_the_start_alone():
    engine, problem = case((3, 4, 7), "Linf", 2)
    start = stripes(problem)
    found = search_windows(engine, problem, start, 30, (0.1, 0.1))
    torch.testing.assert_close(found["margin"], margin(engine.model(found["point"]), problem.y))
    assert torch.equal(found["done"], found["margin"] > 0)
    assert torch.equal(start, stripes(problem))
