"""What is needed to repeat a run."""

import os
import platform
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from torchstress.core.version import __version__

CUDNN_FLAGS = {"deterministic": True, "benchmark": False}
"""What every run sets while it lasts."""
_HOST = f"CPU ({platform.machine()})"
_VERSIONS = {"numpy": np.__version__, "python": platform.python_version()}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _HOST if device.type == "cpu" else device.type


def numerics(device: torch.device) -> dict[str, Any]:
    """The settings, beyond model and data, that can change a number."""
    settings = {"torchstress": __version__, "torch": str(torch.__version__), "device_type": device.type}
    if device.type != "cuda":
        return {**settings, "tf32_matmul": False, "tf32_convolution": False}
    # The fp32_precision getters answer whichever way TF32 was set; allow_tf32 raises after the newer way.
    cudnn: Any = torch.backends.cudnn
    has_tf32 = torch.cuda.get_device_capability(device)[0] >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return {
        **settings,
        "tf32_matmul": has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        "tf32_convolution": has_tf32 and cudnn.conv.fp32_precision == "tf32",
        "card": device_name(device),
        "cudnn": cudnn.version() if cudnn.enabled else None,
        **{f"cudnn_{name}": value for name, value in CUDNN_FLAGS.items()},
    }


def provenance(device: torch.device | None = None, **details: Any) -> dict[str, Any]:
    device = device or torch.device("cpu")
    return {
        **details,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device_name(device),
        **numerics(device),
        **_VERSIONS,
    }
