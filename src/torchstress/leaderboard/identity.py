"""What makes data the official data. An evaluation records its hashes, and `violations` compares them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstress.core.records import tensor_bytes
from torchstress.leaderboard.protocols import Protocol

IMAGES = {
    # SHA-256 of the pixels as uint8 [N, H, W, C].
    "cifar10": "f9b1e2130bab680db56eb06d886f7f1ad0f1183907ceff4659d1735c890f5b04",
    # SHA-1 of the official test.bin, as Gluon's loader pins it. `_as_cifar100_file` rebuilds that file.
    "cifar100": "8fb6623e830365ff53cf14adec797474f5478006",
    # SHA-256 of RobustBench's list of 5,000 file names.
    "imagenet": "d4121626d07722a0126c35b1563042e46a546f1a05ce705f2cdc635896d58574",
}
LABELS = {
    "cifar10": "cbb7365de8ed11f05cc4c3a1e7f78144127c5e851efd83762fb18202461230bb",
    "imagenet": "5e5fd05f241c5ebb6fbe3bca4b2cf91956cab9d2b6a5a357357c9ca82b7d58f3",
}
"""SHA-256 of the labels as little-endian int64. CIFAR-100's are part of its file's checksum."""

# MD5 of each file in the CIFAR-10-C and CIFAR-100-C archives, as TorchUncertainty's loaders pin them.
_CIFAR_C = {
    "gaussian_noise": ("ecaf8b9a2399ffeda7680934c33405fd", "ecc4d366eac432bdf25c024086f5e97d"),
    "shot_noise": ("3a7239bb118894f013d9bf1984be7f11", "b0a1fa6e1e465a747c1b204b1914048a"),
    "impulse_noise": ("2090e01c83519ec51427e65116af6b1a", "3b3c210ddfa0b5cb918ff4537a429fef"),
    "defocus_blur": ("7d1322666342a0702b1957e92f6254bc", "d923e3d9c585a27f0956e2f2ad832564"),
    "glass_blur": ("7361fb4019269e02dbf6925f083e8629", "0bf384f38e5ccbf8dd479d9059b913e1"),
    "motion_blur": ("fffa5f852ff7ad299cfe8a7643f090f4", "732a7e2e54152ff97c742d4c388c5516"),
    "zoom_blur": ("6ea8e63f1c5cdee1517533840641641b", "0204613400c034a81c4830d5df81cb82"),
    "snow": ("bb238de8555123da9c282dea23bd6e55", "0237be164583af146b7b144e73b43465"),
    "frost": ("31f6ab3bce1d9934abfb0cc13656f141", "3a39c6823bdfaa0bf8b12fe7004b8117"),
    "fog": ("7b397314b5670f825465fbcd1f6e9ccd", "4efc7ebd5e82b028bdbe13048e3ea564"),
    "brightness": ("0a81ef75e0b523c3383219c330a85d48", "f22d7195aecd6abb541e27fca230c171"),
    "contrast": ("3c8262171c51307f916c30a3308235a8", "322bb385f1d05154ee197ca16535f71e"),
    "elastic_transform": ("9421657c6cd452429cf6ce96cc412b5f", "a0792bd6581f6810878be71acedfc65a"),
    "pixelate": ("0f14f7e2db14288304e1de10df16832f", "96c00c60f144539e14cffb02ddbd0640"),
    "jpeg_compression": ("2b9cc4c864e0193bb64db8d7728f8187", "c851b7f1324e1d2ffddeb76920576d11"),
    "labels": ("c439b113295ed5254878798ffe28fd54", "bb4026e9ce52996b95f439544568cdb2"),
}
CORRUPTED_FILES = {
    dataset: {name: both[column] for name, both in _CIFAR_C.items()}
    for column, dataset in enumerate(("cifar10", "cifar100"))
}

# The five classes of each of CIFAR-100's superclasses, whose number is the first byte of a record in test.bin.
_SUPERCLASSES = (
    *((4, 30, 55, 72, 95), (1, 32, 67, 73, 91), (54, 62, 70, 82, 92), (9, 10, 16, 28, 61), (0, 51, 53, 57, 83)),
    *((22, 39, 40, 86, 87), (5, 20, 25, 84, 94), (6, 7, 14, 18, 24), (3, 42, 43, 88, 97), (12, 17, 37, 68, 76)),
    *((23, 33, 49, 60, 71), (15, 19, 21, 31, 38), (34, 63, 64, 66, 75), (26, 45, 77, 79, 99), (2, 11, 35, 46, 98)),
    *((27, 29, 44, 78, 93), (36, 50, 65, 74, 80), (47, 52, 56, 59, 96), (8, 13, 48, 58, 90), (41, 69, 81, 85, 89)),
)


def labels_hash(y: Tensor) -> str:
    return hashlib.sha256(y.numpy().astype("<i8").tobytes()).hexdigest()


def ids_hash(ids: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(ids).encode()).hexdigest()


def _as_cifar100_file(x: Tensor, y: Tensor) -> Tensor:
    superclass = torch.from_numpy(np.argsort(np.ravel(_SUPERCLASSES)) // 5)[y.clamp_max(99)]
    return torch.cat([torch.stack([superclass, y], 1).to(torch.uint8), x.flatten(1)], 1)


def images_hash(dataset: str, x: Tensor, y: Tensor) -> str:
    """The hash of images `[N, C, H, W]` that `IMAGES` pins, where it pins one."""
    if dataset == "cifar100" and x.dtype == torch.uint8:
        return hashlib.sha1(tensor_bytes(_as_cifar100_file(x, y)), usedforsecurity=False).hexdigest()
    return hashlib.sha256(tensor_bytes(x.permute(0, 2, 3, 1))).hexdigest()


def violations(protocol: Protocol, record: Mapping[str, Any], labels: Tensor) -> list[str]:
    """How data of the protocol's sample count differs from the official data."""
    dataset, found = protocol.dataset, []
    if labels_hash(labels) != LABELS.get(dataset, record.get("labels")):
        found.append(f"data: the labels are not those of {dataset}'s test set in its official order")
    # The clean images play no part in a corruption board's figure, and may be left out there.
    if (protocol.has_attack or "images" in record) and record.get("images") != IMAGES[dataset]:
        if dataset == "imagenet":
            found.append("data: the images were not read by RobustBench's list of files; give the ImageNet folder")
        else:
            found.append(f"data: the images are not {dataset}'s test set, unchanged and in its official order")
    if not protocol.has_attack:
        official = CORRUPTED_FILES.get(dataset, {"file list": IMAGES["imagenet"]})
        files = record.get("corrupted", {})
        if other := [name for name, checksum in official.items() if files.get(name) != checksum]:
            found.append(f"data: not the official {protocol.corrupted_set}; these differ: {', '.join(other)}")
    return found
