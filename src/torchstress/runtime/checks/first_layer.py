"""What a network's first BatchNorm remembers of the scale of its training images."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from torchstress.runtime.engine import Engine

_SETTLED_STEPS = 200


def variance_ratio(engine: Engine, x: Tensor) -> tuple[float, bool] | None:
    """Compare `x` with the inputs that the first layers were trained on.

    Gives the variance that the first BatchNorm meets on `x` over that of training, in its median channel, and
    whether the first convolution got values in [0, 1]. None, for no pass, if the model has no such trained layers.
    """
    modules = [module for network in engine.networks for module in network.modules()]
    conv, norm = (next((m for m in modules if isinstance(m, kind)), None) for kind in (nn.Conv2d, nn.BatchNorm2d))
    if conv is None or not isinstance(norm, nn.BatchNorm2d) or (trained := norm.running_var) is None:
        return None
    # Old checkpoints do not count their steps.
    if bool((trained == 1).all()) or 0 < int(norm.num_batches_tracked or 0) < _SETTLED_STEPS:
        return None
    ranges: list[Tensor] = []
    variances: list[Tensor] = []
    with ExitStack() as stack:
        stack.enter_context(conv.register_forward_pre_hook(lambda _, given: ranges.extend(torch.aminmax(given[0]))))
        stack.enter_context(
            norm.register_forward_pre_hook(lambda _, given: variances.append(given[0].float().var((0, 2, 3))))
        )
        engine.outputs(x)
    if not (ranges and variances):
        return None
    alive = trained > 1e-3 * trained.max()
    ratio = torch.stack(variances).mean(0)[alive] / trained[alive]
    return float(ratio.median()), all(-1e-3 <= float(value) <= 1.001 for value in ranges)
