from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torchstress as ts
from tests.support.card import DEVICE
from tests.support.models import classified, small_cnn
from torchstress.runtime import placement
from torchstress.runtime.cost import Budget
from torchstress.runtime.placement import ModelMemoryManager


@pytest.mark.cuda
@pytest.mark.parametrize("fails", [False, True])
def test_one_model_at_a_time_and_all_put_back(monkeypatch, fails):
    models = {name: nn.Linear(2, 2, bias=False) for name in "abc"}
    models["b"].cuda()
    models["a"].weight.grad = gradient = torch.ones(2, 2)
    storage, copy, targets = models["a"].weight.data_ptr(), placement._copy_to, []
    monkeypatch.setattr(placement, "_copy_to", lambda tensor, to: targets.append(to.type) or copy(tensor, to))

    def visit():
        with ModelMemoryManager(models, "cuda") as manager:
            for name in models:
                with manager.use(name):
                    assert [other for other, model in models.items() if model.weight.is_cuda] == [name]
                    if fails and name == "c":
                        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if fails else nullcontext():
        visit()
    assert targets.count("cuda") == 4  # each once, and b back to where it lived
    assert [model.weight.is_cuda for model in models.values()] == [False, True, False]
    assert models["a"].weight.data_ptr() == storage
    assert models["a"].weight.grad is gradient


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layers_weights_arrive_in_one_block():
    models, x = {"visitor": nn.GRU(4, 3), "resident": nn.GRU(4, 3).cuda()}, torch.rand(5, 2, 4)
    expected = models["visitor"](x)[0]
    with ModelMemoryManager(models, "cuda") as manager, manager.use("visitor") as model:
        torch.testing.assert_close(model(x.cuda())[0].cpu(), expected, atol=2e-3, rtol=0)
    assert models["resident"](x.cuda())[0].is_cuda
    assert torch.equal(models["visitor"](x)[0], expected)


def test_an_absent_device_is_refused():
    with pytest.raises(ts.InputError, match="CUDA devices"):
        placement.choose_device("cuda:99")


@pytest.mark.cuda
def test_peak_memory_is_that_of_one_model():
    _, x, y = classified(4)
    size = 2**26
    models = {name: small_cnn() for name in "abc"}
    for model in models.values():
        model.ballast = nn.Parameter(torch.zeros(size // 4))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ts.CompositionalExperiment(models, x, y, attack="none", verbose=False).run()
    assert size <= torch.cuda.max_memory_allocated() - before < 1.5 * size
    assert {weight.device.type for model in models.values() for weight in model.parameters()} == {"cpu"}


@pytest.mark.cuda
@pytest.mark.parametrize("attack", [None, "pgd"])
def test_cpu_and_gpu_sweeps_agree(attack):
    on_cpu, on_gpu = (ts.sweep(*classified(200), attack=attack, device=device) for device in ("cpu", "cuda"))
    assert (on_cpu.correct == on_gpu.correct).float().mean() > 0.99


def test_a_model_that_cannot_move_runs_where_its_data_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = torch.device("cuda", 1)
    assert placement.choose_device(None, abs, data=card) == card
    assert placement.choose_device(None, nn.Sequential(torch.ao.nn.quantized.DeQuantize())) == placement.CPU
    assert placement.ModelMemoryManager({"module": small_cnn(), "function": abs}).device == placement.CPU


@pytest.fixture
def two_cards(monkeypatch):
    """CUDA as `choose_device` sees it. Yields the cards that were made current."""
    chosen = []
    stubs = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": lambda: 0}
    for name, stub in {**stubs, "set_device": chosen.append, "memory_reserved": lambda card: 0}.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    return chosen


class Holding(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers, self.step = nn.ModuleList([small_cnn()]), step

    def forward(self, x):
        return self.layers[0](self.step(x))


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.shifts, self.heads = small_cnn(), [torch.zeros(3, 1, 1)], [nn.Linear(10, 10)]

    def forward(self, x):
        return self.heads[0](self.net(x - self.shifts[0]))


def immovable():
    net, mean = small_cnn(), torch.zeros(3, 1, 1)
    frozen = torch.jit.freeze(torch.jit.script(small_cnn()))
    return [frozen, ts.attacks.EoT(lambda x: net(x), draws=1), Holding(lambda x: x - mean)]


def movable():
    return [torch.jit.script(Holding(nn.ReLU())), ts.attacks.EoT(small_cnn()), Holding(lambda x: x.relu()), Listing()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_card_is_chosen_only_for_models_that_can_go_there(request):
    models = immovable(), movable()
    request.getfixturevalue("two_cards")
    assert [{placement.choose_device(None, model).type for model in group} for group in models] == [{"cpu"}, {"cuda"}]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_model_runs_on_a_machine_with_a_card():
    _, x, y = classified(4)
    for models, kind in ((immovable(), "cpu"), (movable(), "cuda")):
        assert {ts.sweep(model, x, y, ["blur"], [0, 1]).provenance["device_type"] for model in models} == {kind}


@pytest.mark.cuda
def test_tensors_and_modules_in_plain_lists_move_too():
    with placement.placed(model := Listing(), DEVICE):
        assert model.shifts[0].is_cuda
        assert model.heads[0].weight.is_cuda
    assert not model.shifts[0].is_cuda


@pytest.mark.cuda
def test_a_lightning_module_knows_where_it_runs():
    pytest.importorskip("lightning")
    from tests.support.lightning_model import Classifier

    with placement.placed(model := Classifier(), DEVICE):
        assert model.device == DEVICE
    assert model.device == placement.CPU


def test_a_model_that_is_split_over_cards_stays_so(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(placement, "_copy_to", lambda *_: pytest.fail("A weight was moved."))
    with FakeTensorMode():
        model = nn.Sequential(*(nn.Linear(2, 2, device=f"lazy:{index}") for index in range(2)))
    with ModelMemoryManager({"split": model}) as manager, manager.use("split"):
        assert manager.device == model[0].weight.device


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_split_model_is_attacked_where_it_lies():
    model, x, y = classified()
    expected = ts.attacks.PGD()(model, x, y).robust
    model.cuda(0)[-1].cuda(1).register_forward_pre_hook(lambda _, inputs: (inputs[0].cuda(1),))
    assert (ts.sweep(model, x, y, ["none"], [1], attack="pgd").correct[0, 0] != expected).sum() <= 1


def test_a_rank_takes_its_own_card_unless_the_script_uses_another(monkeypatch, two_cards):
    assert placement.choose_device() == torch.device("cuda", 0)
    assert two_cards == []
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [placement.choose_device()] == two_cards == [torch.device("cuda", 1)]
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda card: 2**21)
    assert placement.choose_device() == torch.device("cuda", 1)
    assert len(two_cards) == 1


def test_a_mac_is_waited_for_and_not_billed(monkeypatch):
    waits, mac = [], torch.device("mps")
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("wait"))
    placement.synchronize(mac)
    assert waits == ["wait"]
    assert Budget().price(mac) == 0 < Budget().price(torch.device("cuda"))
