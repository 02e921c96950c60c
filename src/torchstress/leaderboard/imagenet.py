"""RobustBench's 5,000 ImageNet images, read as it reads them."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from torchstress.core.errors import InputError, TorchstressWarning, unknown
from torchstress.loading.images import Preprocess, plain
from torchstress.loading.robustbench_zoo import PREPROCESSINGS
from torchstress.loading.zoo_package import package_folder
from torchstress.runtime.threads import in_threads

_SIZES_READ = 64


def official_list() -> tuple[list[str], Tensor]:
    """The files, as "wnid/name.JPEG", and their labels."""
    folder = package_folder() / "helper_files"
    ids = (folder / "imagenet_test_image_ids.txt").read_text().split()
    classes = json.loads((folder / "imagenet_class_to_id_map.json").read_text())
    return ids, torch.tensor([classes[name.partition("/")[0]] for name in ids])


def as_preprocess(preprocessing: str | Preprocess) -> Preprocess:
    if isinstance(preprocessing, Preprocess) and preprocessing.size is not None:
        return plain(preprocessing)  # what a result can record, and `verify` repeat
    if not isinstance(preprocessing, str) or preprocessing not in PREPROCESSINGS:
        raise unknown("preprocessing", preprocessing, PREPROCESSINGS)
    return PREPROCESSINGS[preprocessing]


def locate(folders: Sequence[Path], ids: Sequence[str]) -> list[Path] | None:
    """The listed files in the first of `folders` that has any, in class folders or flat as the archive unpacks."""
    for folder in folders:
        for names in (ids, [name.partition("/")[2] for name in ids]):
            files = [folder / name for name in names]
            missing = [file for file in files if not file.is_file()]
            if not missing:
                return files
            if len(missing) < len(files):
                raise InputError(
                    f"{len(missing):,} of the {len(files):,} images on RobustBench's list are missing, such as "
                    f"{missing[0]}. Restore them, or pass a smaller n_examples for a trial."
                )
    return None


def warn_if_resized(files: Sequence[Path]) -> None:
    """The originals come in many sizes, so one shorter side throughout gives away a copy that was resized."""
    sides = []
    for file in files[:_SIZES_READ]:
        with suppress(OSError), Image.open(file) as image:  # a damaged file is named when it is read
            sides.append(min(image.size))
    if len(sides) == _SIZES_READ and len(set(sides)) == 1:
        message = (
            f"The ImageNet files all have a shorter side of {sides[0]}, so they were resized before. The figure will "
            "not be that of the official images: use the original files."
        )
        warnings.warn(message, TorchstressWarning, stacklevel=2)


class ListedImages(Dataset[Tensor]):
    """uint8 images, decoded on demand. EXIF tags are ignored, as in every published ImageNet figure."""

    def __init__(self, files: Sequence[Path], preprocess: Preprocess) -> None:
        self.files, self.preprocess = files, preprocess

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        try:
            with Image.open(self.files[index]) as image:
                return self.preprocess(self._padded(image.convert("RGB")))
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"Cannot use the image {self.files[index]}: {error}. Restore that file.") from error

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        return in_threads(self.__getitem__, indices)

    def _padded(self, image: Image.Image) -> Image.Image:
        """A bare crop pads a smaller image with black, as torchvision's does."""
        if self.preprocess.resize is not None or self.preprocess.size is None:
            return image
        height, width = self.preprocess.size
        down, across = max(height - image.height, 0), max(width - image.width, 0)
        return ImageOps.expand(image, (across // 2, down // 2, (across + 1) // 2, (down + 1) // 2))
