from types import SimpleNamespace

import pytest

from torchstress.runtime import cost


@pytest.fixture
def clock(monkeypatch):
    """The estimate's clock, which moves only as a test adds to its `seconds`."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(cost, "now", lambda: clock.seconds)
    return clock
