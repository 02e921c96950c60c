"""A miniature RobustBench: 40 tiny synthetic images stand in for CIFAR-10, so that a protocol runs in seconds."""

import copy
import functools
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import torchstress as ts
from torchstress.leaderboard import identity
from torchstress.leaderboard.protocols import CORRUPTIONS, PROTOCOLS

N = 40


def linear(seed=0, side=4, classes=10):
    """Its exact robustness is known in closed form."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes))
    with torch.no_grad():
        model[1].weight.copy_(torch.randn(classes, 3 * side * side, generator=generator))
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return model.eval()


def labelled(model, n=N, side=4):
    """uint8 images, labelled by the model but for every eighth."""
    x = torch.randint(256, (n, 3, side, side), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
    with torch.no_grad():
        logits = model(x / 255)
    y = logits.argmax(1)
    y[::8] = (y[::8] + 1) % logits.shape[1]
    return x, y


@contextmanager
def small_boards(x, y):
    """Make `x` and `y` the official CIFAR-10."""
    boards = {board: replace(protocol, n_samples=len(x)) for board, protocol in PROTOCOLS.items()}
    with (
        mock.patch.dict(PROTOCOLS, boards),
        mock.patch.dict(identity.IMAGES, cifar10=identity.images_hash("cifar10", x, y)),
        mock.patch.dict(identity.LABELS, cifar10=identity.labels_hash(y)),
    ):
        yield


@functools.cache
def _evaluated():
    model = linear()
    x, y = labelled(model)
    with small_boards(x, y), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bundle.safetensors")
        ts.robustbench_eval(model, "cifar10", "Linf", data=(x, y), bundle=path, verbose=False)
        return model, x, y, ts.load(path)


def evaluated():
    """`(model, x, y, bundle)` from one run of standard AutoAttack, as copies that a test may damage."""
    return copy.deepcopy(_evaluated())


def write_cifar_c(folder, x, y):
    """Files in the official layout, each cell with its own noise. Returns them as `[15, 5, N, H, W, C]`."""
    folder.mkdir(parents=True)
    clean = x.permute(0, 2, 3, 1).numpy()
    noise = np.random.default_rng(0).normal(size=(15, 5, *clean.shape)) * 20 * np.arange(1, 6).reshape(5, 1, 1, 1, 1)
    cells = (clean + noise).clip(0, 255).astype(np.uint8)
    for name, five in zip(CORRUPTIONS, cells, strict=True):
        np.save(folder / f"{name}.npy", np.concatenate(five))
    np.save(folder / "labels.npy", np.tile(y.numpy(), 5).astype(np.uint8))
    return torch.from_numpy(cells)


def fragile():
    """A model for 32 x 32 images that the first attack always breaks, which keeps AutoAttack short."""
    return linear(side=32)
