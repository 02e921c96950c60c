import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchstress.attacks import EoT
from torchstress.runtime.engine import Engine


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.first, self.layer, self.last = nn.Conv1d(5, 5, 1), kind(4, 3, batch_first=True), nn.Conv1d(5, 5, 1)

    def forward(self, x):
        return self.last(self.layer.forward(self.first(x))[0])[:, -1]


class WithCudnn(TorchFunctionMode):
    """Notes the switch at each convolution and recurrent layer."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.conv1d, torch.lstm, torch.gru, torch.rnn_tanh):
            self.seen.add(("convolution" if func is torch.conv1d else "recurrent", torch.backends.cudnn.enabled))
        return func(*args, **(kwargs or {}))


def gradient(engine, x):
    return engine.gradient(x, lambda logits, _: (logits[:, 0],))[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_only_recurrent_layers_leave_cudnn_and_only_for_gradients(kind, device):
    model, x = Recurrent(kind).to(device), torch.rand(2, 5, 4, device=device)
    with Engine(lambda rows: model(rows), default_device=x.device) as engine:
        with WithCudnn() as climbing:
            assert gradient(engine, x).any()
        with WithCudnn() as scoring:
            engine.outputs(x)
    assert climbing.seen == {("convolution", True), ("recurrent", False)}
    assert scoring.seen == {("convolution", True), ("recurrent", True)}


@pytest.mark.cuda
def test_a_recurrent_model_inside_eot_has_its_gradient_on_a_card():
    model, x = Recurrent().cuda(), torch.rand(2, 5, 4, device="cuda")
    with Engine(model) as plain, Engine(EoT(model, draws=2)) as wrapped:
        torch.testing.assert_close(gradient(wrapped, x), gradient(plain, x))


class Interrupting(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.lstm:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


def test_the_switch_comes_back_after_an_interrupt_in_the_layer():
    with Engine(Recurrent()) as engine, Interrupting(), pytest.raises(KeyboardInterrupt):
        gradient(engine, torch.rand(2, 5, 4))
    assert torch.backends.cudnn.enabled
