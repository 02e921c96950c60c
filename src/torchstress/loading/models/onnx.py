"""A model that ONNX Runtime runs, on the device of its input."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstress.core.errors import InputError, require
from torchstress.core.outputs import USUAL_NAMES
from torchstress.core.provenance import numerics

_ONNX_TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def _runtime() -> Any:
    return require("onnxruntime", "onnx")


class _Session:
    """ONNX Runtime's session, which is opened anew when the device changes."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._open(None)

    def __getstate__(self) -> str:
        """What a fingerprint sees. The model's buffer stands for the file."""
        return _runtime().__version__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)

    def _open(self, card: dict[str, Any] | None) -> None:
        options = _runtime().SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        providers = [(_CUDA, card), _CPU] if card and _CUDA in _runtime().get_available_providers() else [_CPU]
        self.session, self._card = _runtime().InferenceSession(str(self._path), options, providers=providers), card
        self.session.disable_fallback()  # else a failed call moves it to the CPU for good

    def get_providers(self) -> list[str]:
        return self.session.get_providers()

    def run(self, output: str, inputs: dict[str, Any], device: torch.device) -> Any:
        card = None
        if device.type == "cuda":  # kernels are not chosen by timing, so that a run repeats
            tf32 = int(numerics(device)["tf32_convolution"])
            card = {"device_id": device.index, "use_tf32": tf32, "cudnn_conv_algo_search": "HEURISTIC"}
        if card != self._card:
            self._open(card)
        if card and _CUDA not in self.get_providers():
            raise InputError(
                f"ONNX Runtime cannot run on {device}. Install onnxruntime-gpu for this CUDA and cuDNN in place of "
                "onnxruntime, or choose the device 'cpu'."
            )
        try:
            return self.session.run([output], inputs)[0]
        except Exception as error:  # ONNX Runtime's errors share no base but this
            raise RuntimeError(" ".join(str(error).split())) from error


class OnnxModel(nn.Module):
    """An ONNX file, run by ONNX Runtime. It has no gradients. Its input may be channels-last, or uint8 pixels."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.is_cpu_only = _CUDA not in _runtime().get_available_providers()
        opened = _Session(path)
        session = opened.session
        inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")") if inputs else None
        if len(inputs) != 1 or kind not in _ONNX_TYPES or not inputs[0].shape:
            takes = ", ".join(f"{one.name} ({one.type})" for one in inputs)
            raise InputError(f"{path} takes {takes or 'nothing'}. Export it with the images as its only input.")
        if not (usual := [name for name in USUAL_NAMES if name in outputs]) and len(outputs) > 1:
            raise InputError(f"{path} has the outputs {', '.join(outputs)}. Name the one to measure 'logits'.")
        shape = tuple(inputs[0].shape)
        self.is_channels_last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
        self.shape = (shape[0], shape[3], *shape[1:3]) if self.is_channels_last else shape
        self.kind, self.input, self.output = kind, inputs[0].name, (usual or outputs)[0]
        self._run = opened.run
        digest = hashlib.sha256()
        for file in sorted(path.parent.iterdir()):  # large weights lie beside it, as NAME.onnx.data or NAME.onnx_data
            if file.name in (path.name, f"{path.name}.data", f"{path.name}_data"):
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
        # Stands for the weights in checkpoints' keys and in the provenance.
        self.register_buffer("sha256", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        given = x.detach().permute(0, 2, 3, 1) if self.is_channels_last else x.detach()
        given = (given * 255).round() if self.kind == "uint8" else given
        array = np.ascontiguousarray(given.cpu().numpy(), _ONNX_TYPES[self.kind])
        return torch.as_tensor(self._run(self.output, {self.input: array}, x.device), device=x.device)
