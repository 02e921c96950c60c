"""Images at the size that a model takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchstress.core.errors import InputError, MissingExtraError, unknown
from torchstress.loading.decoding import decode

ValueRange = tuple[float, float]
Source = Path | bytes | Image.Image | np.ndarray

LONGEST_SIDE = 8192
_DECODED: ContextVar[dict[tuple[Path | bytes, int | None], Image.Image | np.ndarray]] = ContextVar("decoded")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Preprocess:
    """Resize an image, then crop its centre, as torchvision does. Nothing is normalised.

    Args:
        resize: The length of the shorter side, or (height, width), in pixels; at most 8,192.
        crop: The side of the crop, or (height, width).
        interpolation: "nearest", "box", "bilinear", "hamming", "bicubic" or "lanczos".
        grey: Whether the model takes one channel instead of three.
    """

    resize: int | tuple[int, int] | None = None
    crop: int | tuple[int, ...] | None = None
    interpolation: str = "bilinear"
    grey: bool = False

    def __post_init__(self) -> None:
        for name, sides in (("resize", self.resize), ("crop", self.crop)):
            if sides is not None and not 1 <= np.min(sides) <= np.max(sides) <= LONGEST_SIDE:
                raise InputError(f"{name} is {sides}. Give a size from 1 to {LONGEST_SIDE:,} pixels.")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise unknown("interpolation", self.interpolation, map(str.lower, Image.Resampling.__members__))

    @property
    def size(self) -> tuple[int, ...] | None:
        """Height and width of the result, where they are fixed."""
        if self.crop is not None:
            return (self.crop, self.crop) if isinstance(self.crop, int) else self.crop
        return self.resize if isinstance(self.resize, tuple) else None

    def __call__(self, image: Image.Image) -> Tensor:
        """A PIL `image` of any mode as RGB or grey uint8 `[C, H, W]`; a 16-bit one as float32 in [0, 1]."""
        if is_deep(image):
            return self.bands(scaled(np.atleast_3d(np.asarray(image)), None))
        image = image.convert("RGBA") if "transparency" in image.info else image
        if image.mode in ("LA", "RGBA"):
            *colours, alpha = (low < high for low, high in np.array(image.getextrema()))
            if alpha and not any(colours):
                raise InputError("The image is drawn in its alpha channel alone. Save it on an opaque background.")
        mode = "L" if self.grey else "RGB"
        return self._sized_8_bit(image if image.mode == mode else image.convert(mode))

    def bands(self, pixels: np.ndarray) -> Tensor:
        """`pixels` `[H, W, C]` with any number of bands, uint8 or float32 in [0, 1], as `[C, H, W]` of that dtype."""
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
            return self(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        if self.grey and pixels.shape[2] == 3:
            pixels = pixels @ _LUMA[:, None]
        sized = [self._sized(Image.fromarray(np.ascontiguousarray(band))) for band in pixels.transpose(2, 0, 1)]
        x = torch.cat(sized * (3 if len(sized) == 1 and not self.grey else 1))
        return x.clamp(0, 1) if x.is_floating_point() else x  # bicubic filters overshoot

    def _sized_8_bit(self, image: Image.Image) -> Tensor:
        return self._sized(image)

    def _sized(self, image: Image.Image) -> Tensor:
        if self.resize is not None:
            if isinstance(self.resize, int):
                width, height = (self.resize * side // min(image.size) for side in image.size)
            else:
                height, width = self.resize
            if width * height > 4 * LONGEST_SIDE**2:
                raise InputError(f"it is so narrow that it would be resized to {height}x{width}")
            if image.size != (width, height):
                image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop is not None and self.size is not None:
            height, width = self.size
            if height > image.height or width > image.width:
                raise InputError(f"it is {image.height}x{image.width}, smaller than the crop; resize it first")
            top, left = round((image.height - height) / 2), round((image.width - width) / 2)
            image = image.crop((left, top, left + width, top + height))
        if image.mode != "RGB":
            return torch.from_numpy(np.array(image))[None]
        # Band by band is three times as quick as transposing the pixels.
        planes = bytearray().join(image.tobytes("raw", band) for band in "RGB")
        return torch.from_numpy(np.frombuffer(planes, np.uint8).reshape(3, image.height, image.width))


@dataclass(frozen=True)
class LibraryPreprocess(Preprocess):
    """The sizing of a model's own library, where that is more than a resize and a crop; those come nearest to it."""

    steps: str = ""
    function: Callable[[Image.Image], Tensor] | None = field(default=None, repr=False, compare=False)

    def _sized_8_bit(self, image: Image.Image) -> Tensor:
        assert self.function is not None
        return self.function(image.copy())  # others may need the image too

    def _sized(self, image: Image.Image) -> Tensor:
        raise InputError("the model's library sizes only 8-bit grey or colour images; give --resize and --crop")


def plain(preprocess: Preprocess) -> Preprocess:
    """The resize and crop alone."""
    return Preprocess(preprocess.resize, preprocess.crop, preprocess.interpolation, preprocess.grey)


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def as_value_range(value_range: Any) -> ValueRange | None:
    if value_range is None:
        return None
    if np.shape(value_range) != (2,) or not np.isfinite(value_range).all() or value_range[0] >= value_range[1]:
        raise InputError(f"The value range is {value_range}. Give the stored values of black and white: 0 4095.")
    return float(value_range[0]), float(value_range[1])


def scaled(pixels: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Stored values as uint8, or as float32 in [0, 1]. Those outside a stated range are clipped to it."""
    is_unsigned = pixels.dtype.kind == "u"
    if is_unsigned and pixels.itemsize == 1:
        if value_range in (None, (0, 255)):
            return pixels
        if value_range is not None and value_range[1] > 255:
            raise InputError(f"it has 8 bits, so it cannot reach the stated {value_range[1]:g}")
    if value_range is None and not (is_unsigned and pixels.itemsize == 2):
        kind = "floats" if pixels.dtype.kind == "f" else "signed or 32-bit integers"
        raise InputError(f"its pixels are {kind} of unknown range; state it with --value-range LOW HIGH (value_range=)")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise InputError("some of its pixels are NaN or infinite; fill them in")
    low, high = value_range or (0, 65535)
    return ((pixels.astype(np.float64) - low) / (high - low)).clip(0, 1).astype(np.float32)


@contextmanager
def decoding_once() -> Iterator[None]:
    """Inside, this thread decodes a file only once, however often it is read."""
    token = _DECODED.set({})
    try:
        yield
    finally:
        _DECODED.reset(token)


def _decoded(source: Path | bytes, bands: int | None) -> Image.Image | np.ndarray:
    known = _DECODED.get({})
    if (source, bands) not in known:
        known[source, bands] = decode(source.read_bytes() if isinstance(source, Path) else source, bands)
    return known[source, bands]


def stored_pixels(source: Source, bands: int | None = None) -> Image.Image | np.ndarray:
    """An ordinary 8-bit image as Pillow holds it; any other as its stored values `[H, W, C]`."""
    image = _decoded(source, bands) if isinstance(source, Path | bytes) else source
    if isinstance(image, np.ndarray) or is_deep(image) or len(image.getbands()) == bands not in (1, 3):
        return np.atleast_3d(np.asarray(image))
    return image


def read_image(
    source: Source,
    preprocess: Preprocess,
    *,
    name: object = None,
    value_range: ValueRange | None = None,
    bands: int | None = None,
) -> Tensor:
    """`[C, H, W]`, upright as its EXIF tag says: uint8, or float32 in [0, 1] where 8 bits would lose something.

    Alpha is dropped, as training loaders do, unless the model takes that many `bands`.
    """
    try:
        image = stored_pixels(source, bands)
        if isinstance(image, Image.Image):
            if value_range in (None, (0, 255)):
                return preprocess(image)
            image = np.atleast_3d(np.asarray(image.convert("L" if preprocess.grey else "RGB")))
        return preprocess.bands(scaled(image, value_range))
    except MissingExtraError:
        raise
    except Exception as error:  # decoders raise errors of every kind on a damaged file
        fix = "" if isinstance(error, InputError) else " Replace or remove that file."
        raise InputError(f"Cannot use the image {name or source}: {error}.{fix}") from error
