"""What the manual's shell commands take for granted: the reader's files and hub models, as small as they can be."""

import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import torchstress as ts
from tests.support import boards, detection, manual, tables
from torchstress.loading import Preprocess, load_model
from torchstress.loading.datasets import CIFAR10_CLASSES
from torchstress.loading.models import LoadedModel

SIDE = 32
HUBS = ("timm:", "torchvision:", "hf:", "clip:", "robustbench:")


def pictures(n=10):
    """uint8 images in which the cell of the class, of 4 x 4, is a little brighter. A few attack steps hide that."""
    y = torch.arange(n) % 10
    cells = nn.functional.one_hot(y, 16).view(n, 1, 4, 4).float()
    grain = torch.randint(-20, 21, (n, 3, SIDE, SIDE // 2), generator=torch.Generator().manual_seed(0))
    grain = torch.stack([grain, -grain], -1).flatten(-2)  # which leaves each cell's mean alone
    return (128 + grain + 2 * nn.functional.interpolate(cells, SIDE)).byte(), y


def classifier(scale=50.0):
    """Names the brightest cell, at any size and under any normalisation."""
    head = nn.Linear(48, 10, bias=False)
    head.weight.data = scale * (torch.eye(10, 16) - 1 / 16).repeat(1, 3)
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), head).eval()


def actor():
    """Tips a Hopper over at once, which keeps its episodes short."""
    policy = nn.Linear(11, 3)
    policy.weight.data, policy.bias.data = 0.01 * torch.eye(3, 11), -torch.ones(3)
    return policy


def hub_model(spec, weights=None, *, task="classification", **options):
    if not str(spec).startswith(HUBS):
        return load_model(spec, weights, task=task, **options)
    if task == "detection":
        return LoadedModel(detection.Rectangles(), Preprocess())
    model = nn.Conv2d(3, 10, 1) if task == "segmentation" else classifier()
    return LoadedModel(ts.Normalized(model, manual.MEAN, manual.STD).eval(), Preprocess(SIDE, SIDE))


def _image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(path)


def _program(line):
    return lambda path: path.write_text(line + "\n")


def _image_folder(path):
    for pixels, label in zip(*pictures(), strict=True):
        _image(pixels, path / CIFAR10_CLASSES[label] / "0.png")


def _photos(path):
    for index, pixels in enumerate(pictures()[0]):
        _image(pixels, path / f"{index}.png")


def _voc(path):
    for index, pixels in enumerate(pictures(2)[0]):
        _image(pixels, path / "JPEGImages" / f"{index}.jpg")
        _image((pixels[:1] > 128).byte(), path / "SegmentationClass" / f"{index}.png")
    (path / "ImageSets" / "Segmentation").mkdir(parents=True)
    (path / "ImageSets" / "Segmentation" / "val.txt").write_text("0\n1\n")


def _tag_manifest(path):
    _photos(Path("tagged"))
    rows = [(f"tagged/{index}.png", f"{CIFAR10_CLASSES[index]};{CIFAR10_CLASSES[index - 1]}") for index in (0, 1)]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(path, index=False)


def _apps(path):
    table, y, dates = tables.dated_table(200)
    table = table.rename(columns={"a": "nr_permissions", "b": "nr_services"})
    dates -= pd.DateOffset(years=2)
    table.assign(sha256=[f"{row:064x}" for row in table.index], date=dates, malware=y).to_csv(path, index=False)


def _arrays(path):
    x, y = pictures()
    np.savez(path, x=x, y=y)


def _weights(path, scale=50.0):
    torch.save(classifier(scale).state_dict(), path)


def _checkpoints(path):
    path.mkdir()
    for epoch in (1, 2):
        _weights(path / f"epoch{epoch}.pt", 25.0 * epoch)


def _onnx(path):
    with warnings.catch_warnings(action="ignore"):  # the exporter that needs no further package is deprecated
        torch.onnx.export(classifier(), pictures()[0] / 255, path, input_names=["x"], dynamo=False)


def _result(path, scale=50.0):
    ts.sweep(classifier(scale), *pictures(), ["noise"], [0, 1]).save(path)


_CLASSIFIER = "from tests.support.manual_files import classifier as build"
_FOREST = """
from sklearn.ensemble import RandomForestClassifier
def forest(): return RandomForestClassifier(3, max_depth=2, random_state=0)
"""
WRITERS = {
    **dict.fromkeys(["net.py", "tagger.py"], _program(_CLASSIFIER)),
    "model.py": _program(_CLASSIFIER + _FOREST),
    "decoder.py": _program("from tests.support.sound import PitchBands as build"),
    "policy.py": _program("from tests.support.manual_files import actor as make_actor"),
    **dict.fromkeys(["first.pt", "last.pt", "w.pt"], _weights),
    **dict.fromkeys(["runs", "checkpoints"], _checkpoints),
    "int8.onnx": _onnx,
    **dict.fromkeys(["imagenet/val", "val", "images"], _image_folder),
    **dict.fromkeys(["names.txt", "tags.txt"], _program("\n".join(CIFAR10_CLASSES))),
    "photos": _photos,
    "test.npz": _arrays,
    "VOC2012": _voc,
    "labels.csv": _tag_manifest,
    "coco/annotations/instances_val2017.json": lambda path: detection.write_coco(path.parents[1]),
    "digits": lambda path: manual.audio(),
    "apps.csv": _apps,
    **dict.fromkeys(["run.safetensors", "before.safetensors", "old"], _result),
    **dict.fromkeys(["after.safetensors", "new"], partial(_result, scale=60.0)),
}


def write_if_named(word):
    """Write the file or folder that a word of a command names, unless an earlier command has left it."""
    path = Path(word.partition(":")[0])
    if path.as_posix() in WRITERS and not path.exists():
        WRITERS[path.as_posix()](path)


@contextmanager
def downloads(n):
    """Hubs give small models, and the official CIFAR-10 is `n` of the pictures."""
    x, y = pictures(n)
    (cifar := Path("test_batch.bin")).write_bytes(torch.cat([y[:, None].byte(), x.flatten(1)], 1).numpy().tobytes())
    with (
        mock.patch("torchstress.cli.inputs.load_model", hub_model),
        mock.patch("torchstress.loading.datasets.download", return_value=cifar),
        boards.small_boards(x, y),
    ):
        yield
