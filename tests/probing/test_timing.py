from types import SimpleNamespace

import pytest
import torch

import torchstress as ts
from tests.support.models import Calls, classified
from torchstress.probing import model_study, timing


@pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
@pytest.mark.parametrize("eps", [0.01, 0.1])
def test_the_estimate_of_fast_is_near_the_passes_that_it_takes(eps, monkeypatch):
    """With a clock on which a forward pass takes a second, and a backward pass nothing."""
    model, x, y = classified(48)
    estimates = []
    monkeypatch.setattr(timing, "seconds_per_row", lambda *_, limit: 1.0)
    monkeypatch.setattr(
        model_study, "estimate_seconds", lambda *given: estimates.append(timing.estimate_seconds(*given)) or 0.0
    )
    with Calls(model) as calls:
        ts.CompositionalExperiment({"net": model}, x, y, ["blur", "noise"], "fast", [0.5, 1], eps=eps).run()
    assert 0.5 < estimates[0] / sum(calls.sizes) < 2


@pytest.mark.parametrize(("per_call", "per_row", "largest"), [(0.2, 1e-3, 512), (0.0, 0.04, 16), (0.0, 2.0, 2)])
def test_the_cost_of_a_call_is_not_taken_for_that_of_its_rows(monkeypatch, per_call, per_row, largest):
    sizes = []

    def seconds_of(work, device):
        work()
        return per_call + per_row * sizes[-1]

    monkeypatch.setattr(timing, "seconds_of", seconds_of)
    engine = SimpleNamespace(device=torch.device("cpu"))
    found = timing.seconds_per_row(engine, torch.zeros(4, 3), lambda rows: sizes.append(len(rows)), limit=512)
    assert found == pytest.approx(per_row + per_call / 512)
    assert max(sizes) == largest
