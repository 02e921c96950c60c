"""The imitated card against what CUDA is documented to do. The tests marked `cuda` run on a real one too."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.card import DEVICE, HostTrafficError, card_environment, imitated_card
from tests.support.models import classified, images, small_cnn
from torchstress.runtime.engine import Engine

PLACES = {
    "factory": (lambda x: torch.ones(2, device="cuda"), "cuda"),
    "list": (lambda x: torch.tensor([1, 2], device=x.device), "cuda"),
    "new_tensor": (lambda x: x.new_tensor([1.0]), "cuda"),
    "like": (lambda x: torch.zeros_like(x), "cuda"),
    "like, on the host": (lambda x: torch.zeros_like(x, device="cpu"), "cpu"),
    "view": (lambda x: x[1:].T, "cuda"),
    "host scalar": (lambda x: torch.tensor(2.0) * x, "cuda"),
    "host indices": (lambda x: x[torch.tensor([0])], "cuda"),
    "to a tensor": (lambda x: torch.ones(2).to(x), "cuda"),
    "cast": (lambda x: x.to(torch.int64), "cuda"),
    "back": (lambda x: x.cpu(), "cpu"),
    "copied into the host": (lambda x: torch.empty(x.shape).copy_(x), "cpu"),
    "deep copy": (copy.deepcopy, "cuda"),
    "in a thread": (lambda x: ThreadPoolExecutor(1).submit(torch.cos, x).result(), "cuda"),
}
REFUSED = {
    "mixed devices": lambda x: x + torch.ones(4),
    "joined with a host scalar": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "added into the host": lambda x: torch.tensor(1.0).add_(x.sum()),
    "weights on the host": lambda x: F.linear(x, torch.ones(2, 4)),
    "the host indexed from the card": lambda x: torch.ones(4)[x.argmax(1)],
    "gathered by host indices": lambda x: x.gather(1, torch.zeros(3, 1, dtype=torch.long)),
    "numpy": lambda x: x.numpy(),
    "host generator": lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    "integer product": lambda x: x.long() @ x.long().T,
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "a size": lambda x: x[: x.argmax()],
    "repeats": lambda x: x.repeat_interleave(x.argmax(1), 0),
    "a list as index": lambda x: x[[0, 2]],
    "a number assigned to rows": lambda x: x.__setitem__(x.argmax(0), 1.0),
    "copy to the card": lambda x: torch.ones(4).to(x.device),
    "copy to the host": lambda x: x.cpu(),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", PLACES)
def test_a_result_is_where_cuda_puts_it(name):
    work, place = PLACES[name]
    x = torch.arange(12.0).view(3, 4)
    assert work(x.cuda()).device.type == place
    assert x.device.type == "cpu"


@pytest.mark.cuda
@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_cuda_refuses(name):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|device"):
        REFUSED[name](torch.ones(3, 4, device="cuda"))


@pytest.mark.cuda
def test_a_gradient_is_where_its_leaf_is():
    model, x = small_cnn().cuda(), images(2).requires_grad_()
    assert torch.autograd.grad(model(x.cuda()).sum(), x)[0].device.type == "cpu"
    model(x.cuda()).sum().backward()
    assert (x.grad.device.type, next(model.parameters()).grad.device.type) == ("cpu", "cuda")


@pytest.mark.cuda
def test_it_has_a_generator_of_its_own():
    host, drawn = torch.get_rng_state(), []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        drawn.append(F.dropout(torch.rand(64, device="cuda")))
    assert torch.equal(*drawn)
    assert not torch.equal(drawn[0], F.dropout(torch.rand(64, device="cuda")))
    assert torch.equal(host, torch.get_rng_state())


@pytest.mark.cuda
def test_a_graph_repeats_its_kernels_on_the_same_memory():
    x, total, graph, factor = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        scaled = x * factor
        total += scaled
    assert total.tolist() == [0] * 4
    factor = 100
    for value in (3, 4):
        x.fill_(value)
        graph.replay()
    assert (scaled.tolist(), total.tolist()) == ([8] * 4, [14] * 4)


@pytest.mark.cuda
def test_recurrent_layers_have_no_gradient_in_eval_mode():
    x = torch.ones(5, 2, 4, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="training mode"):
        nn.GRU(4, 3).cuda().eval()(x)[0].sum().backward()


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_and_can_be_refused(name):
    with imitated_card() as card:
        x = torch.eye(3, 4, device=DEVICE)
        x[x > 1] = 1.0
        F.one_hot(x.argmax(1), 4).where(x > 0, 0) + torch.ones(4).to(DEVICE, non_blocking=True)
        assert not card.waits
        WAITS[name](x)
        assert card.waits.total() == 1
        with card.no_host_traffic(), pytest.raises(HostTrafficError):
            WAITS[name](x)


@pytest.mark.parametrize("work", [lambda: torch.ones(4).to(DEVICE, non_blocking=True), lambda: torch.randn(4)])
def test_traffic_that_does_not_wait_can_be_refused_too(work):
    with imitated_card() as card, card.no_host_traffic(), pytest.raises(HostTrafficError):
        work()


def test_its_memory_is_counted_freed_and_enforced():
    with imitated_card(memory=1000) as card:
        x = torch.empty(100, device=DEVICE)
        view, doubled = x[1:], x * 2
        assert torch.cuda.memory_allocated() == 800
        with pytest.raises(torch.OutOfMemoryError):
            x + 1
        del x, doubled
        assert (card.allocated, card.peak) == (400, 800)
        del view
        assert card.allocated == 0
    assert not torch.cuda.is_available()


def test_activations_and_the_backward_pass_take_memory():
    with imitated_card() as card:
        x = torch.ones(1000, device=DEVICE, requires_grad=True)
        total = x.exp().exp().sum()
        assert card.allocated == 3 * 4000 + 4
        torch.autograd.grad(total, x)
        assert card.peak >= 4 * 4000


def test_tf32_rounds_convolutions_unless_it_is_off(request):
    x, weight = torch.full((1, 2, 1, 1), 1 + 2**-12), torch.ones(1, 2, 1, 1)
    with imitated_card():
        x, weight = x.cuda(), weight.cuda()
        assert F.conv2d(x, weight).item() == 2
        assert (x.view(1, 2) @ weight.view(2, 1)).item() == 2 + 2**-11
        for flags, precision in ((torch.backends.cudnn.conv, "ieee"), (torch.backends.cuda.matmul, "tf32")):
            request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
            flags.fp32_precision = precision
        assert F.conv2d(x, weight).item() == 2 + 2**-11
        assert (x.view(1, 2) @ weight.view(2, 1)).item() == 2


def test_rounding_follows_the_batch_size_and_nothing_else():
    x, layer = images(6, 32), nn.Conv2d(32, 8, 3)
    with imitated_card(), Engine(layer, device="cuda") as engine:
        whole, again, halves = engine(x.cuda()), engine(x.cuda()), torch.cat(list(map(engine, x.cuda().chunk(2))))
        assert torch.equal(whole, again)
        assert 0 < (whole - halves).abs().max() < 1e-5


@pytest.mark.cuda
def test_a_convolution_keeps_its_layout_and_its_complaints():
    layer, x = nn.Conv2d(4, 2, 1).cuda(), images(2, 4).cuda()
    for layout in (torch.contiguous_format, torch.channels_last):
        assert layer(x.contiguous(memory_format=layout)).is_contiguous(memory_format=layout)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        layer(x[:, :1])


def test_autocast_for_cuda_applies():
    model, x, _ = classified(2)
    with imitated_card(), torch.autocast("cuda", torch.bfloat16):
        assert (model(x).dtype, model.cuda()(x.cuda()).dtype) == (torch.float32, torch.bfloat16)


def test_only_the_tests_marked_cuda_see_a_card_that_is_present(tmp_path):
    (tmp_path / "test_seen.py").write_text("""
import subprocess, sys, pytest, torch

def seen_by_a_child():
    return subprocess.run([sys.executable, "-c", "import torch; exit(torch.cuda.is_available())"]).returncode

def test_plain():
    assert not torch.cuda.is_available() and not seen_by_a_child()

@pytest.mark.cuda(real="this test")
def test_marked():
    assert torch.cuda.get_device_properties(0).total_memory == 12345
""")
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.conftest", "-p", "no:cacheprovider", str(tmp_path)]
    for options, passed in (([], "test_plain"), (["--real-card"], "test_marked")):
        done = subprocess.run([*command, *options], env=card_environment(12345), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"{passed} PASSED" in done.stdout
        assert "1 passed" in done.stdout
