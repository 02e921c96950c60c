"""Whether a user's transforms repeat."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchstress.core.findings import Finding
from torchstress.runtime.isolation import private_rng
from torchstress.transforms.base import Transform


def unrepeatable_transforms(transforms: Iterable[Transform | None], x: Tensor, key: Tensor) -> list[Finding]:
    """Apply those that run a user's code to the first row twice, with the same key and global generators."""

    def apply(transform: Transform) -> Tensor:
        with private_rng(x.device, 0):
            return transform(x[:1], 1.0, key=key[:1])

    own = [t for t in dict.fromkeys(transforms) if t is not None and any(map(_is_users_code, t.modules()))]
    if not (names := [t.name for t in own if not torch.allclose(apply(t), apply(t), atol=1e-5, equal_nan=True)]):
        return []
    evidence = f"{', '.join(names)} gave two different results for one sample, so this run will not repeat."
    fix = "Draw from the global generators (np.random.normal, torch.randn), which each run seeds."
    return [Finding("unrepeatable-transform", evidence, fix)]


def _is_users_code(module: torch.nn.Module) -> bool:
    built_in = type(module).__module__.partition(".")[0] in ("torchstress", "torch")
    return not built_in or any(map(callable, vars(module).values()))
