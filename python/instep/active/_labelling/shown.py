"""Turns what `show(id)` returns into texts, and pictures that have pixels and nothing else."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from instep.active._labelling import scan
from instep.active._labelling.scan import Scan, Volume
from instep.active._people import needs_extra

_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_CHANNELS = range(1, 5)
_DARK = 1 / 8  # An image with nothing brighter is a mask, or of a scale of its own.


class Picture(NamedTuple):
    data: bytes
    format: str
    size: tuple[int, int]
    """Height and width."""
    sources: list[Path]
    volume: Volume | None = None
    """The real values, if the picture shows only a part of them."""


def is_image(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1 or hasattr(value, "getbands") or isinstance(value, Scan)


def parts_shown(show: Callable[[int], Any], id: int) -> list[str | Picture]:
    value = show(id)
    parts = value if isinstance(value, list | tuple) else [value]
    return [_part(part, f"show({id})") for part in parts]


def _part(value: Any, call: str) -> str | Picture:
    if isinstance(value, str):
        # Unlike Path's, this test takes a name that is too long for no file.
        if not (value.lower().endswith(_SUFFIXES + scan.SUFFIXES) and os.path.isfile(value)):  # noqa: PTH113
            return value
    elif not isinstance(value, os.PathLike) and not is_image(value):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"{call} must return an image (tensor, array, PIL image or path), a Scan, a text, or a "
            f"list of those, not a {type(value).__name__}{shape}"
        )
    with needs_extra("showing images"):
        import numpy  # noqa: F401
        from PIL import Image

    if isinstance(value, str | os.PathLike):
        if not str(value).lower().endswith(scan.SUFFIXES):
            with Image.open(value) as image:
                return _of_image(image, call)
        value = Scan(value)
    if isinstance(value, Scan):
        return _of_scan(value)
    return _of_image(value, call) if isinstance(value, Image.Image) else _of_array(value, call)


def _of_image(original: Any, call: str) -> Picture:
    from PIL import ImageCms, ImageOps

    image: Any = ImageOps.exif_transpose(original)
    if image.mode not in ("L", "RGB") and not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if (profile := image.info.get("icc_profile")) and image.mode.startswith("RGB"):
        with contextlib.suppress(ImageCms.PyCMSError):  # The colours stay when the profile goes.
            usual = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), usual)
    pixels, name = scan.array_of(image), getattr(original, "filename", "")
    if original.format in ("JPEG", "MPO"):  # As a PNG it would be several times as large.
        picture = _encoded(pixels, "jpeg", quality=95, subsampling=0)
    else:
        picture = _encoded(pixels) if image.mode == "RGBA" else _of_array(pixels, call)
    return picture._replace(sources=[Path(name)] if name and Path(name).exists() else [])


def _of_scan(value: Scan, *, channels_last: bool = False) -> Picture:
    volume = scan.volume_of(value, channels_last=channels_last)
    return _encoded(volume.middle())._replace(sources=scan.sources_of(value), volume=volume)


def _of_array(image: Any, call: str) -> Picture:
    import numpy

    pixels = _channels_last(image, call)
    white, channels = 255 if pixels.dtype == "u1" else 1, pixels.shape[2]
    finite = numpy.nan_to_num(pixels.astype("f8"), posinf=0, neginf=0)
    least, greatest = finite.min(), finite.max()
    # An opacity is mostly all or nothing, and leaves something to see.
    opacity = finite[..., -1]
    is_opacity = opacity.max() == white and numpy.isin(opacity, (0, white)).mean() > 0.9
    is_opacity = is_opacity and greatest <= white and (opacity == white).mean() > 0.5
    if (
        channels == 2
        or (channels == 4 and not is_opacity)
        or (channels == 1 and greatest - least > 255)
    ):
        return _of_scan(Scan(pixels[None]), channels_last=True)
    if least < 0 or greatest > white or least < greatest < _DARK * white:
        window = scan.window_of(finite) if channels == 1 else (least, max(greatest, least + 1e-30))
    else:
        window = 0, white
    return _encoded(scan.in_bytes(pixels, window))


def _channels_last(image: Any, call: str) -> Any:
    pixels = scan.array_of(image)
    shape = pixels.shape
    pixels = pixels[..., None] if len(shape) == 2 else pixels
    # Where both ends could be the channels, torch's come first and NumPy's last.
    if len(shape) == 3 and shape[0] in _CHANNELS:
        is_colour = shape[2] in (1, 3, 4)
        if not is_colour or (isinstance(image, Tensor) and shape[0] != 2):
            pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise ValueError(
            f"{call} returned an image of shape {shape}; it must be (height, width), with up to 4 "
            "channels before or after that, if any. Show a volume as instep.active.Scan(volume)"
        )
    return pixels


def _encoded(pixels: Any, format: str = "png", **options: Any) -> Picture:
    """From bare bytes, so that no metadata can come along."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(
        file, format, **options
    )
    return Picture(file.getvalue(), format, pixels.shape[:2], [])
