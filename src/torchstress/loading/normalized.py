"""Normalisation inside the model, so that transforms and eps are in raw pixel units."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchstress.core.errors import InputError

STATISTICS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "mnist": ((0.1307,), (0.3081,)),
}


class Normalized(nn.Module):
    """Makes a model that expects normalised images take them in [0, 1]: `model((x - mean) / std)`.

    Args:
        model: The network.
        mean: One number, or one per channel, for pixels in [0, 1].
        std: The standard deviations, likewise.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float] | float, std: Sequence[float] | float) -> None:
        super().__init__()
        if any(isinstance(module, Normalized) for module in model.modules()):
            raise InputError("The model already normalises its input. Normalise once: pass it as it is.")
        self.model = model
        self.training = getattr(model, "training", False)  # a frozen TorchScript module has no mode
        device = next((weight.device for weight in model.parameters()), None)
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.as_tensor(values, dtype=torch.float32, device=device).reshape(-1, 1, 1)
            self.register_buffer(name, tensor, persistent=False)
        if not bool((self.mean.abs() <= 1).all() & (self.std > 0).all() & (self.std <= 1).all()):
            raise InputError(f"mean {mean} and std {std} are not in units of [0, 1]. Divide 0-255 values by 255.")

    def forward(self, x: Tensor | list[Tensor]) -> Any:
        """The model's outputs for images `x` `[B, C, H, W]` in [0, 1]."""
        if isinstance(x, list):  # a detector's images
            return self.model([((image - self.mean) / self.std).to(image.dtype) for image in x])
        if max(len(self.mean), len(self.std)) not in (1, x.shape[1]):
            raise InputError(
                f"The model takes {len(self.mean)} channels, and the images have {x.shape[1]}. "
                "Convert them: x.expand(-1, 3, -1, -1) turns grey into colour."
            )
        return self.model(((x - self.mean) / self.std).to(x.dtype))
