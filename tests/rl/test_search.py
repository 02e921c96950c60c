"""The search on a card. A machine with one often lacks pydantic, which only the wrappers need."""

import copy

import pytest
import torch
from torch import nn

import torchstress as ts
from tests.support.rl import Drift, shown_and_true
from torchstress.rl.layout import ObservationLayout
from torchstress.rl.policy import Policy
from torchstress.rl.search import search


def directly(actor):
    policy = Policy(actor, ObservationLayout(Drift().observation_space), Drift().action_space)
    with policy.running():
        x = policy.tensor(torch.linspace(-0.3, 0.3, 12).reshape(3, 4).numpy())
        found = search(policy, x, x - 0.05, x + 0.05, torch.arange(3, device=x.device), steps=10, restarts=16)
    return found.point.cpu(), x.cpu()


def in_an_environment(actor):
    pytest.importorskip("pydantic")
    env = ts.rl.make_robust(Drift(), [ts.rl.ShiftSpec("observation", "adversarial", {"actor": actor})])
    return [torch.tensor(rows).float() for rows in shown_and_true(env)]


@pytest.mark.cuda
@pytest.mark.parametrize("attack", [directly, in_an_environment])
@pytest.mark.parametrize("form", ["module", "closure"])
def test_the_search_runs_where_the_actor_is(form, attack):
    net = nn.Linear(4, 2).requires_grad_(False)
    on_card = copy.deepcopy(net).cuda()
    weight, bias = on_card.weight.detach(), on_card.bias.detach()
    actor = on_card if form == "module" else lambda x: x @ weight.T + bias
    pairs = [attack(net), attack(actor)]
    here, there = [(net(shown) - net(true)).norm(dim=1) for shown, true in pairs]
    assert here.any()
    torch.testing.assert_close(here, there, rtol=1e-3, atol=1e-5)
