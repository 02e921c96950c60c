import pytest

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
