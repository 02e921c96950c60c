import gc

import pytest
import torch
from torch import nn

import torchstress as ts
from tests.support.models import Calls, classified
from torchstress.core.records import digest
from torchstress.runtime.device import memory
from torchstress.runtime.engine import Engine
from torchstress.runtime.fingerprint import weights_hash

X = torch.rand(3, 100)


def mlp(width, depth):
    """For each row it keeps the input and `depth` activations of `width` floats."""
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(nn.Linear(100, width), nn.Tanh(), *hidden, nn.Linear(width, 2))


@pytest.fixture
def card(monkeypatch):
    """Chunks are sized as on a card of 64 MiB."""
    monkeypatch.setattr(memory, "capacity", lambda device: 2**26)


def test_the_footprint_is_that_of_the_activations_without_the_weights():
    footprint = memory.measure(mlp(300, 5), X[:1])
    assert (footprint.saved, footprint.largest) == (4 * (100 + 5 * 300), 4 * 300)
    assert footprint.fixed == 4 * (100 * 300 + 4 * 300 * 300 + 300 * 2)


@pytest.mark.parametrize(("width", "depth"), [(400, 2), (400, 40), (2000, 2)])
def test_a_chunk_with_gradients_fills_much_of_the_card_and_no_more(card, width, depth):
    with Engine(mlp(width, depth)) as engine:
        engine.outputs(X)
        rows = engine.chunk_rows(100, grad=True)
        assert rows < engine.chunk_rows(100)
    weights = sum(weight.nbytes for weight in engine.model.parameters())
    assert 0.05 * 2**26 < rows * 4 * (100 + width * depth) < 0.6 * (2**26 - 0.99 * weights)
    assert rows % 8 == 0


def test_a_model_is_measured_once_unseen_and_then_forgotten_with_it(card):
    model = nn.Sequential(mlp(300, 2), nn.Dropout())
    model[1].forward = lambda x: x + torch.rand_like(x)
    outputs, sizes = [], []
    for _ in range(2):
        with Calls(model) as calls, Engine(model) as engine:
            outputs.append(engine.outputs(X))
        sizes.append((calls.sizes, engine.passes.forward))
    assert sizes == [([2, 4, 3], 3), ([3], 3)]
    assert torch.equal(*outputs)
    address = id(model)
    del model, engine, calls
    gc.collect()
    assert address not in memory._KNOWN


def test_a_model_without_a_graph_gets_the_assumed_size(card):
    with Engine(lambda x: x.detach()[:, :2]) as engine:
        engine.outputs(X)
        assert engine.chunk_rows(100) == 1304


def test_no_chunk_exceeds_the_grid_of_a_card():
    assert memory.rows_on_card(2**40, memory.Footprint(16, 4, 0), 1, grad=False) <= 65_535


def test_the_next_engine_knows_where_memory_ran_out_unless_nothing_fitted():
    sizes, most = [], 5

    def model(x):
        sizes.append(len(x))
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    def run():
        sizes.clear()
        Engine(model).outputs(torch.zeros(10, 2))
        return sizes

    assert run() == [10, 5, 5]
    assert run() == [5, 5]
    most = 0
    with pytest.raises(ts.ResourceError):
        run()
    most = 10
    assert run() == [10]


def test_a_sweep_in_measured_chunks_gives_the_same_verdicts(monkeypatch):
    model, x, y = classified(16)
    expected = ts.sweep(model, x, y, device="cpu")
    monkeypatch.setattr(memory, "capacity", lambda device: 2**22)
    with Calls(model) as calls:
        assert torch.equal(ts.sweep(model, x, y, device="cpu").predictions, expected.predictions)
    assert calls.sizes.count(max(calls.sizes)) > 4


@pytest.mark.cuda(memory=2**28)
def test_a_full_chunk_of_a_wide_network_fits_and_uses_the_card():
    blocks = (layer for _ in range(12) for layer in (nn.Conv2d(160, 160, 3, padding=1), nn.BatchNorm2d(160), nn.SiLU()))
    model = nn.Sequential(nn.Conv2d(3, 160, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
    with Calls(model) as calls, Engine(model) as engine:
        engine.measure(torch.rand(1, 3, 32, 32))
        rows = engine.chunk_rows(3072, grad=True)
        torch.cuda.reset_peak_memory_stats()
        engine.gradient(torch.rand(rows, 3, 32, 32, device="cuda"), lambda logits, _: (logits[:, 0],))
    assert calls.sizes[2:] == [rows]
    assert torch.cuda.max_memory_allocated() > 0.25 * memory.capacity(engine.device)
    torch.cuda.empty_cache()


def test_on_a_cpu_a_large_model_gets_chunks_whose_activations_stay_small():
    with Engine(mlp(2**14, 1)) as engine:
        engine.outputs(X)
        assert engine.chunk_rows(100) * 4 * 2**14 == 2**24


def test_a_remembered_hash_of_the_weights_never_outlives_a_change():
    model = mlp(4, 1)
    first = weights_hash(model)
    model[0].weight.data.copy_(model[0].weight.data.flip(0))
    assert first != weights_hash(model) == digest(model.state_dict())
    model[0].weight.data.copy_(model[0].weight.data.flip(0))
    assert weights_hash(model) == first
