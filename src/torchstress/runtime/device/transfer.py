"""A shard's way to the device: read while the last one runs, hashed and sent as 8-bit pixels."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import data

from torchstress.core.records import digest, tensor_bytes
from torchstress.core.turns import TURN
from torchstress.runtime.threads import in_threads

Item = TypeVar("Item")

PIXELS = "-uint8"
"""Ends a digest in which images were hashed as 8-bit pixels. Version 0.1 hashed them all as floats."""
_LARGE_IMAGE = 2**15
# torchvision's classes that draw no random numbers.
_FIXED_DATASETS = ("ImageFolder", "ImageNet", "CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "SVHN")
_FIXED_STEPS = ("Resize", "CenterCrop", "Grayscale", "ToTensor", "PILToTensor", "ToImage", "ToDtype", "Normalize")


def are_pixels(x: Tensor) -> bool:
    return x.dtype == torch.uint8 and x.ndim == 4


def are_large_images(x: Tensor) -> bool:
    """Smaller ones cost next to nothing to hash as floats, and so keep the digests of version 0.1."""
    return x.ndim == 4 and x.shape[1:].numel() > _LARGE_IMAGE


def samples_digest(span: range, x: Tensor, y: Tensor | None) -> str:
    """A sum over the samples of a hash of position, input and label, so that the digests of shards add up.

    A large image has one digest as uint8 and as those values divided by 255.
    """
    assert len(x) == len(span)
    x, large = x.detach().cpu(), are_large_images(x)
    labels = [None] * len(span) if y is None else _target_texts(y)
    shape, rows = list(x.shape[1:]), x.unbind()

    def hashed(place: int) -> str:
        row = _as_pixels(rows[place]) if large else rows[place]
        as_pixels = large and row.dtype == torch.uint8
        # Stored results are paired by these hashes, so a quicker one cannot take their place.
        hasher = hashlib.blake2b(digest_size=32) if as_pixels else hashlib.sha256()
        hasher.update(f"{row.dtype}{shape}:{span[place]}:{labels[place]}:".encode())
        hasher.update(tensor_bytes(row))
        return hasher.hexdigest() + PIXELS * as_pixels

    places = range(len(span))
    return add_digests(in_threads(hashed, places) if large and are_pixels(x) else map(hashed, places))


def _target_texts(y: Tensor) -> list[object]:
    return list(y.tolist()) if y.ndim == 1 else [digest({"y": target}) for target in y.cpu()]


def _as_pixels(image: Tensor) -> Tensor:
    if image.dtype != torch.float32:
        return image
    pixels = (image * 255).round_().to(torch.uint8)
    return pixels if torch.equal(pixels / 255, image) else image


def add_digests(digests: Iterable[str]) -> str:
    digests = list(digests)
    total = sum(int(part.removesuffix(PIXELS), 16) for part in digests) % 2**256
    return f"{total:064x}" + PIXELS * any(part.endswith(PIXELS) for part in digests)


def pinned(x: Tensor, device: torch.device) -> Tensor:
    """`x` in memory that a card reads by itself. Lists of indices stay as they are."""
    if device.type != "cuda" or x.device.type != "cpu" or x.ndim < 2:
        return x
    with torch.cuda.device(device):  # a new thread starts on card 0
        return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)


def draws_nothing(source: Any) -> bool:
    """Whether reading a data set or loader is known to leave this process's random generators alone.

    They are shared by all threads, so only such data can be read while a model runs, which may draw from them too.
    """
    kind = type(source)
    if isinstance(source, data.DataLoader):
        return source.num_workers > 0 or (source.collate_fn is data.default_collate and draws_nothing(source.dataset))
    if kind is data.Subset:
        return draws_nothing(source.dataset)
    if kind.__module__.startswith(("torchstress.loading.", "torchstress.leaderboard.imagenet")):
        if getattr(source, "reads_foreign_items", False):
            return False
        return getattr(source, "preprocess", None) is None or draws_nothing(source.preprocess)
    if not kind.__module__.startswith("torchvision."):
        return kind is data.TensorDataset
    if kind.__name__ in _FIXED_DATASETS:
        decoder = getattr(getattr(source, "loader", kind), "__module__", "")
        steps = (source.transform, source.target_transform)
        return decoder.startswith("torchvision.") and all(step is None or draws_nothing(step) for step in steps)
    return all(map(draws_nothing, source.transforms)) if kind.__name__ == "Compose" else kind.__name__ in _FIXED_STEPS


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, each made in a thread while the last one is in use. The first is made here: it may fork workers."""
    item = next(items, None)
    with ThreadPoolExecutor(1, "torchstress-reader", TURN.shared()) as reader:
        while item is not None:
            coming = reader.submit(next, items, None)
            yield item
            item = coming.result()
