"""Two-class models with one output: a logit, or the probability of class 1."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstress.core import keys
from torchstress.core.errors import InputError, unknown
from torchstress.core.fixed_batch import for_any_batch
from torchstress.core.outputs import unwrap_output

KINDS = ("logit", "probability")
_SIGMOIDS = (torch.sigmoid, Tensor.sigmoid, torch.special.expit, torch.ops.aten.sigmoid.default)
_LINEAR = (nn.functional.linear, torch.conv1d, torch.conv2d, torch.ops.aten.linear.default)
_SATURATED, _TRIAL_ROWS = 0.02, 16


class _LastSteps(TorchFunctionMode):
    """Remembers a model's last linear layer and sigmoid. A probability has no gradient left once it rounds to 1."""

    logit: Tensor | None = None
    probability: Tensor | None = None
    linear: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SIGMOIDS and args:
            self.logit, self.probability = args[0], result
        elif func in _LINEAR:
            self.linear = result
        return result

    def logit_of(self, p: Tensor) -> Tensor:
        """`p` `[B, 1]` as a logit. Only where it is what that sigmoid gave is the sigmoid's input taken."""
        tiny = torch.finfo(torch.float32).tiny
        computed = p.clamp_min(tiny).log() - (1 - p).clamp_min(tiny).log()
        if self.logit is None or self.probability is None or self.probability.numel() != p.numel():
            return computed
        return torch.where(self.probability.reshape(p.shape) == p, self.logit.reshape(p.shape), computed)


class Binary(nn.Module):
    """A two-class model with one output per sample, as one with the logits `[0, z]`.

    Sweeps and attacks do this by themselves. Use it where they cannot tell what the output is.

    Args:
        model: Returns `[N]` or `[N, 1]`. Class 1 is predicted above a logit of 0, or a probability of 0.5.
        output: "logit" or "probability".

    Examples:
        >>> Binary(nn.Identity(), "probability")(torch.tensor([0.2, 0.9])).softmax(1)
        tensor([[0.8000, 0.2000],
                [0.1000, 0.9000]])
    """

    def __init__(self, model: Callable[[Tensor], Any], output: Literal["logit", "probability"]) -> None:
        super().__init__()
        if output not in KINDS:
            raise unknown("kind of output", output, KINDS)
        self.model, self.output = for_any_batch(model), output
        self.training = getattr(model, "training", False)

    def forward(self, x: Tensor) -> Tensor:
        """Logits `[B, 2]` for the inputs `x`, of which the first is 0."""
        if self.output == "logit":
            z = _column(self.model, x)
        else:
            with _LastSteps() as sigmoid:
                p = _column(self.model, x)
            z = sigmoid.logit_of(p).masked_fill((p < 0) | (p > 1), torch.nan)  # no probability, so no answer
        return torch.cat([torch.zeros_like(z), z], 1)


def _column(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    output = unwrap_output(model(x))
    if output.numel() != len(x):
        raise InputError(f"The model returned shape {list(output.shape)} for {len(x)} samples, not one number each.")
    return output.reshape(len(x), 1).to(torch.promote_types(output.dtype, torch.float32))


def has_one_output(outputs: Tensor) -> bool:
    return outputs.is_floating_point() and outputs.ndim <= 2 and outputs.numel() == len(outputs)


def kind_of_output(call: Callable[[Tensor], Tensor], x: Tensor) -> Literal["logit", "probability"]:
    """What the one output of `call` is: by its range, else by its last operation, else by its range on wild inputs."""
    x = x[:_TRIAL_ROWS].detach()
    with torch.no_grad():
        with _LastSteps() as seen:
            values = call(x.clone()).flatten()
        if bool(((values < 0) | (values > 1)).any()):
            return "logit"
        for last, kind in ((seen.probability, "probability"), (seen.linear, "logit")):
            if last is not None and torch.equal(last.flatten(), values):
                return kind  # type: ignore[return-value]
        noise = keys.normal(torch.arange(_TRIAL_ROWS, device=x.device), x.shape[1:]).to(x.dtype)
        for wild in (-x, 30 * x, -30 * x, noise, 30 * noise) if x.is_floating_point() else ():
            with suppress(RuntimeError, AssertionError, ValueError):  # it may check its input
                values = torch.cat([values, call(wild).flatten()])
    low, high = (float(end) for end in values.nan_to_num(0.5, 0.5, 0.5).aminmax())
    if low < 0 or high > 1:
        return "logit"
    if (low < _SATURATED and high > 0.5) or (high > 1 - _SATURATED and low < 0.5):
        return "probability"
    raise InputError(
        f"The model has one output, from {low:.3g} to {high:.3g} on these samples, which may be a logit or a "
        "probability. Say which: torchstress.Binary(model, 'logit' or 'probability'), or --binary."
    )
