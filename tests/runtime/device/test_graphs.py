from contextlib import contextmanager

import pytest
import torch
from torch import nn

import torchstress as ts
from tests.support.card import imitated_card
from tests.support.models import Calls, classified
from torchstress.attacks import PGD, Fast, MinNorm
from torchstress.runtime.device import graphs
from torchstress.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")


def attacked(model, x, y, attack=None, **options):
    with Engine(model, batch_size=8, **options) as engine:
        return (attack or Fast(0.02)).run(engine, x, y), engine.notes["search_step"]


@pytest.fixture
def captures(monkeypatch):
    """The batch size of each capture, and whether it has a backward pass."""
    made, start = [], graphs._Captured.__init__

    def noted(self, pool, forward, x):
        made.append((len(x), x.requires_grad))
        start(self, pool, forward, x)

    monkeypatch.setattr(graphs._Captured, "__init__", noted)
    return made


@pytest.mark.cuda
@pytest.mark.parametrize(
    "attack",
    [
        Fast(0.02, effort=0.2),
        Fast(0.02, effort=0.2, precision="bfloat16", channels_last=True),
        PGD(0.02),
        PGD(0.02, steps=8, early_stop=False),
        MinNorm(effort=0.1, norm="L2"),
    ],
    ids=["fast", "bfloat16", "pgd", "every step", "min-norm"],
)
def test_replayed_passes_give_the_eager_examples_and_are_counted(attack):
    model, x, y = classified(12)
    with Calls(model.cuda()) as eager_calls:
        expected, eager = attacked(model, x, y, attack)
    with Calls(model) as calls:
        out, replayed = attacked(model, x, y, attack, cuda_graph=True)
    assert (eager, replayed) == ("eager", "CUDA graph")
    torch.testing.assert_close(out.x_adv, expected.x_adv)
    assert out.passes == expected.passes
    assert attack.name == "fast" or len(calls.sizes) < len(eager_calls.sizes)


@pytest.mark.cuda
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)], ids=["logits", "probabilities"])
def test_a_sweep_keeps_its_graphs_between_shards(last, captures):
    model, x, y = classified(12)
    options = {"attack": PGD(0.005, steps=5, early_stop=False), "shard_size": 4}
    expected = ts.sweep(nn.Sequential(model, last), x, y, ["none"], [1], **options)
    result = ts.sweep(nn.Sequential(model, last), x, y, ["none"], [1], cuda_graph=True, **options)
    assert result.provenance["search_step"] == "CUDA graph"
    assert [size for size, with_gradient in captures if with_gradient] == [4]
    torch.testing.assert_close(result.arrays["loss"], expected.arrays["loss"])


@pytest.mark.cuda
def test_the_option_of_an_attack_serves_a_direct_call_and_the_graphs_go_with_the_run():
    model, x, y = classified(4)
    attack = PGD(0.005, early_stop=False, cuda_graph=True)
    assert attack(model.cuda(), x, y).provenance["search_step"] == "CUDA graph"
    model[-1].weight.data = -model[-1].weight.data  # at another address
    y = model(x.cuda()).argmax(1)
    torch.testing.assert_close(attack(model, x, y).x_adv, PGD(0.005, early_stop=False)(model, x, y).x_adv)


def with_noisy_gradient(noise):
    def hook(_, given):
        if given[0].requires_grad:
            given[0].register_hook(lambda gradient: gradient * (1 + noise * torch.randn_like(gradient)))

    model, x, y = classified(12)
    model.cuda().register_forward_pre_hook(hook)
    return model, x, y


@pytest.mark.cuda
def test_rounding_that_flips_a_gradients_sign_keeps_the_graphs():
    assert attacked(*with_noisy_gradient(1e-3), PGD(0.005), cuda_graph=True)[1] == "CUDA graph"


@pytest.mark.cuda
def test_a_backward_pass_that_disagrees_ends_all_graphs_and_the_note_says_so(captures):
    _, how = attacked(*with_noisy_gradient(0.5), Fast(0.02, effort=0.2), cuda_graph=True)
    assert how == "eager (a replayed pass differs from an eager one)"
    assert len(captures) == 1


@pytest.mark.cuda
def test_a_model_that_waits_for_the_card_runs_eagerly():
    model, x, y = classified(12)
    model.cuda().register_forward_pre_hook(lambda _, given: given[0].sum().item() and None)
    out, how = attacked(model, x, y, PGD(0.005), cuda_graph=True)
    assert how.startswith("eager (")
    assert torch.equal(out.x_adv, attacked(model, x, y, PGD(0.005))[0].x_adv)


def test_without_a_card_passes_run_eagerly():
    out, how = attacked(*classified(8), PGD(0.005), cuda_graph=True)
    assert how == "eager (the device is cpu)"
    assert torch.equal(out.x_adv, attacked(*classified(8), PGD(0.005))[0].x_adv)


def test_a_spoilt_capture_leaves_the_caller_on_its_own_stream():
    @contextmanager
    def on(stream):
        before, current[0] = current[0], stream
        try:
            yield
        finally:
            current[0] = before

    @contextmanager
    def spoilt(_, stream, **__):
        current[0] = stream
        yield
        raise RuntimeError("the capture was invalidated")  # torch would leave the stream only after this

    model, x, y = classified(4)
    with imitated_card(), pytest.MonkeyPatch.context() as patch:
        current = [own := torch.cuda.Stream()]
        for name, value in {"stream": on, "graph": spoilt, "current_stream": lambda: current[0]}.items():
            patch.setattr(torch.cuda, name, value)
        _, how = attacked(model.cuda(), x, y, PGD(0.005, early_stop=False), cuda_graph=True)
    assert how == "eager (the capture was invalidated)"
    assert current[0] is own
