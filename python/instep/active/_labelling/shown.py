"""Turns what `show(id)` returns into texts, and images that a browser can display."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep.active._identity import bytes_of
from instep.active._people import needs_extra

_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Picture(NamedTuple):
    data: bytes
    format: str


def is_image(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands")


def parts_shown(show: Callable[[int], Any], id: int) -> list[str | Picture]:
    value = show(id)
    parts = value if isinstance(value, list | tuple) else [value]
    return [_part(part, f"show({id})") for part in parts]


def _part(value: Any, call: str) -> str | Picture:
    if isinstance(value, str):
        # Unlike Path's, this test takes a name that is too long for no file.
        if not (value.lower().endswith(_SUFFIXES) and os.path.isfile(value)):  # noqa: PTH113
            return value
    elif not isinstance(value, os.PathLike) and not is_image(value):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"{call} must return an image (tensor, array, PIL image or path), a text, or a list of "
            f"those, not a {type(value).__name__}{shape}"
        )
    with needs_extra("showing images"):
        from PIL import Image, ImageOps

    if not isinstance(value, str | os.PathLike):
        return _png(value, call)
    with Image.open(value) as image:
        if image.format == "JPEG":  # As a PNG it would be several times as large.
            return Picture(Path(value).read_bytes(), "jpeg")
        return _png(ImageOps.exif_transpose(image), call)


def _png(image: Any, call: str) -> Picture:
    from PIL import Image

    if isinstance(image, Image.Image) and image.mode.startswith(("I", "F")):  # Over 8 bits.
        values = torch.frombuffer(bytearray(image.convert("F").tobytes()), dtype=torch.float32)
        image = values.view(1, image.height, image.width)
    if not isinstance(image, Image.Image):
        pixels = _pixels(image, call)
        height, width, channels = pixels.shape
        image = Image.frombytes(_MODES[channels], (width, height), bytes_of(pixels))
    file = io.BytesIO()
    (image if image.mode in _MODES.values() else image.convert("RGBA")).save(file, "png")
    return Picture(file.getvalue(), "png")


def _pixels(image: Any, call: str) -> Tensor:
    """Bytes of shape (height, width, channels)."""
    is_tensor, shape = isinstance(image, Tensor), tuple(image.shape)
    if not is_tensor:
        image = torch.from_numpy(image.astype("u1" if image.dtype == "u1" else "f8", order="C"))
    image = image.detach().cpu()
    image = image[..., None] if len(shape) == 2 else image
    # Where both ends could be the channels, torch's come first and NumPy's last.
    if len(shape) == 3 and shape[0] in _MODES and (is_tensor or shape[2] not in _MODES):
        image = image.permute(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in _MODES or not image.numel():
        raise ValueError(
            f"{call} returned an image of shape {shape}; it must be (height, width), with 1, 3 or "
            "4 channels before or after that, if any. Of a volume, show a list of slices"
        )
    if image.dtype == torch.uint8:
        return image  # type: ignore[no-any-return]
    values = image.double().nan_to_num(0, 0, 0)
    least, greatest = values.aminmax()
    if least < 0 or greatest > 1:
        values = (values - least) / ((greatest - least) or 1)
    return (values * 255).round().to(torch.uint8)  # type: ignore[no-any-return]
