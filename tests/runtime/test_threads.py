"""Threads that share a model, or only the process, take turns."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchstress as ts
from torchstress.core import turns


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(144, 10, bias=False)).eval()
    x = torch.rand(32, 3, 8, 8)
    with torch.no_grad():
        model[3].weight.normal_()
        model[0].bias.copy_(-model[0].weight.sum((1, 2, 3)) / 2)
    return model.train(), x, model[3](model[2](model[0](x))).argmax(1)


def overlapping(monkeypatch, first, second):
    """`second` starts while `first` is in its transform, and unless it is held up, goes on only after `first` ends."""
    inside, arrived, over = threading.Event(), threading.Event(), threading.Event()
    enter = turns._Turn.__enter__

    def entering(turn):
        if inside.is_set() and not turn.is_ours and turn._lock.locked():
            arrived.set()
        enter(turn)

    def leading(x, intensity):
        inside.set()
        assert arrived.wait(60)
        return x

    def trailing(x, intensity):
        arrived.set()
        assert over.wait(60)
        return x

    monkeypatch.setattr(turns._Turn, "__enter__", entering)
    with ThreadPoolExecutor(2) as pool:
        (one := pool.submit(first, leading)).add_done_callback(lambda _: over.set())
        assert inside.wait(60)
        other = pool.submit(second, trailing)
        return one.result(), other.result()


def test_a_shared_model_gives_its_usual_figures_and_all_is_left_as_found(monkeypatch):
    model, x, y = classifier()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    state, filters, show = torch.get_rng_state(), list(warnings.filters), warnings.showwarning

    def swept(transform):
        return ts.sweep(model, x, y, {"waits": transform}, [1], batch_size=4)

    for result in overlapping(monkeypatch, swept, swept):
        assert (float(result.accuracy), result.findings) == (1.0, ())
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.backends.cudnn.benchmark, warnings.filters, warnings.showwarning) == (True, filters, show)


@pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
def test_random_models_draw_as_they_do_alone(monkeypatch):
    model, x, y = classifier()

    def swept(transform):
        return ts.sweep(lambda rows: model(rows + torch.randn_like(rows)), x, y, {"waits": transform}, [1]).predictions

    alone = swept(lambda rows, intensity: rows)
    assert all(torch.equal(found, alone) for found in overlapping(monkeypatch, swept, swept))


def test_the_warnings_of_another_thread_stay_out_of_a_result():
    model, x, y = classifier()

    def transform(rows, intensity):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(warnings.warn, "of something else", ts.TorchstressWarning).result()
        return rows

    with pytest.warns(ts.TorchstressWarning, match="of something else"):
        assert ts.sweep(model, x, y, {"unchanged": transform}, [1]).findings == ()


def test_a_run_that_waits_for_another_thread_is_refused_and_does_not_hang(monkeypatch):
    model, x, y = classifier()
    monkeypatch.setattr(turns, "_PATIENCE", 0.01)

    def transform(rows, intensity):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ts.attacks.PGD(1 / 255, steps=1), model, x, y).result().x_adv

    with pytest.raises(ts.TorchstressError, match="Runs take turns"):
        ts.sweep(model, x, y, {"attacked": transform}, [1])
    assert model.training


def test_a_backward_pass_stays_in_the_thread_that_has_the_turn():
    (model, x, y), threaded = classifier(), set()
    model[0].register_full_backward_hook(lambda *_: threaded.add(torch.autograd.is_multithreading_enabled()))
    ts.attacks.FGSM(0.01).perturb(model, x, y)
    assert threaded == {False}
