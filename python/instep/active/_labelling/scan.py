"""A volume for a person to look at, and its form for the page's viewer."""

import gzip
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from instep._support import checks
from instep.active._people import needs_extra

SUFFIXES = (".nii", ".nii.gz")

_MOST_BYTES = 1 << 30  # What a browser's tab can be trusted to hold.
_MOST_SAMPLED = 1 << 20
_FEWEST_FOR_PERCENTILES = 1024
_SOFT_TISSUE = (-160.0, 240.0)
# The axes run towards these sides, so that each slice is upright as radiologists view it.
_TOWARDS = ("I", "P", "L")
_SIDES = ["SI", "AP", "RL"]


class Scan:
    """A volume, as a value for an oracle's `show`. Local.

    The page shows its slices along three axes, with window and level on the real values.

    Args:
        volume: A NIfTI path, an array or a tensor. It has three axes, or two for one slice. Of
            four, the channels are the first or the last, whichever is shorter.
        mask: Drawn over it: whole numbers with 0 for nothing, in the same forms and voxel order.
        spacing: A voxel's size along each axis of `volume`. By default that of the file or of
            MONAI's `MetaTensor`, or else 1.

    Raises:
        TypeError, ValueError: An argument is wrong. When it is shown: the volume and the mask do
            not fit, or take more than 1 GiB.

    Notes:
        - A file or `MetaTensor` that has an orientation is turned upright, with the patient's right
          on the left, and its sides are marked. An array is shown as it lies, without marks.
    """

    def __init__(self, volume: Any, *, mask: Any = None, spacing: Any = None) -> None:
        for name, value in [("volume", volume), *[("mask", mask)] * (mask is not None)]:
            if not isinstance(value, str | os.PathLike) and not hasattr(value, "__array__"):
                raise TypeError(
                    f"{name} must be a NIfTI path, an array or a tensor, not {type(value).__name__}"
                )
        if spacing is not None:
            if not hasattr(spacing, "__len__"):
                raise TypeError(f"spacing must have a number for each axis, but is {spacing!r}")
            spacing = [checks.number("spacing", each, positive=True) for each in spacing]
        self._volume, self._mask, self._spacing = volume, mask, spacing


class Volume(NamedTuple):
    """Of shape (channels, depth, height, width); the mask lacks the first axis."""

    values: Any
    mask: Any
    description: dict[str, Any]

    def data(self) -> bytes:
        """The mask comes first, filled up so that the values are aligned."""
        mask = b"" if self.mask is None else self.mask.tobytes()
        return gzip.compress(mask + bytes(-len(mask) % 4) + self.values.tobytes(), 1, mtime=0)

    def middle(self) -> Any:
        """The bytes of the middle slice, with the channels side by side."""
        import numpy

        slices = self.values[:, self.values.shape[1] // 2]
        return numpy.hstack(list(map(in_bytes, slices, self.description["windows"])))


def sources_of(scan: Scan) -> list[Path]:
    return [
        Path(each) for each in (scan._volume, scan._mask) if isinstance(each, str | os.PathLike)
    ]


def volume_of(scan: Scan, *, channels_last: bool) -> Volume:
    values, affine, is_oriented = _loaded(scan._volume)
    shape, is_file = values.shape, isinstance(scan._volume, str | os.PathLike)
    if not 2 <= values.ndim <= 4 or not values.size:
        raise ValueError(f"a Scan has 2, 3 or 4 axes, none empty, but this one has shape {shape}")
    if values.ndim == 4 and (channels_last or is_file or shape[3] < shape[0]):
        values = values.transpose(3, 0, 1, 2)
    if values.ndim == 3 and affine is not None and not is_file and shape[0] == 1:
        affine = None  # MONAI's slice with its channel, of which the affine does not tell.
    axes = min(values.ndim, 3)
    if axes < 3 and not is_file:
        affine = None
    values = (
        values[None, ..., None] if axes < 3 and is_file else values[(None,) * (4 - values.ndim)]
    )
    mask = None if scan._mask is None else _mask_for(scan._mask, values.shape[1:], affine)
    spacing = [1.0] * 3 if affine is None else [math.hypot(*affine[:3, at]) or 1 for at in range(3)]
    if scan._spacing is not None:
        if len(scan._spacing) != axes:
            raise ValueError(f"spacing has {len(scan._spacing)} numbers for a Scan of {axes} axes")
        spacing = [*scan._spacing, 1.0][:3] if is_file else [1.0, *scan._spacing][-3:]
    if affine is not None and is_oriented:
        values, mask, spacing = _upright(values, mask, spacing, affine)
    values = _narrowed(values)
    if (size := values.nbytes + (0 if mask is None else mask.nbytes)) > _MOST_BYTES:
        raise ValueError(
            f"a Scan of shape {shape} takes {size >> 20} MiB, more than the limit of 1 GiB for the "
            "page; show a part of it, or fewer voxels"
        )
    description = {
        "shape": list(values.shape),
        "dtype": values.dtype.name,
        "mask": None if mask is None else mask.dtype.name,
        "spacing": spacing,
        "sides": _SIDES if affine is not None and is_oriented else None,
        "windows": [window_of(channel) for channel in values],
    }
    return Volume(values, mask, description)


def array_of(value: Any) -> Any:
    import numpy

    if isinstance(value, Tensor):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if (array := numpy.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"an image or Scan must hold real numbers, not {array.dtype}")
    return array


def window_of(values: Any) -> tuple[float, float]:
    """The values to show as black and as white at first."""
    import numpy

    flat = values.reshape(-1)
    flat = flat[:: len(flat) // _MOST_SAMPLED | 1].astype("f8")
    if not len(flat := flat[numpy.isfinite(flat)]):
        return 0.0, 1.0
    low, high = float(flat.min()), float(flat.max())
    if len(flat) >= _FEWEST_FOR_PERCENTILES and low < high:
        if low <= -900 and (abs(flat) < 150).mean() > 0.02:  # Air and tissue, in Hounsfield units.
            return _SOFT_TISSUE
        # Without the background, and without a few voxels that outshine all else.
        high = float(numpy.percentile(flat[flat > low], 99.5))
    return (low, high) if low < high else (low, low + max(1.0, abs(low)))


def in_bytes(values: Any, window: tuple[float, float]) -> Any:
    import numpy

    shades = (values.astype("f8") - window[0]) / (window[1] - window[0])
    return (numpy.nan_to_num(shades).clip(0, 1) * 255).round().astype("u1")


def _loaded(source: Any) -> tuple[Any, Any, bool]:
    """The values; the affine, if there is one; and whether it tells the sides."""
    if not isinstance(source, str | os.PathLike):
        affine = getattr(source, "affine", None)
        # MONAI gives the identity to what has no affine.
        if affine is None or (affine := array_of(affine)).shape != (4, 4) or _is_identity(affine):
            return array_of(source), None, False
        is_lps = str(getattr(source, "meta", {}).get("space", "")).upper().endswith("LPS")
        return array_of(source), affine * [[-1], [-1], [1], [1]] if is_lps else affine, True
    with needs_extra("showing NIfTI files"):
        import nibabel

    try:
        image: Any = nibabel.load(source)
        values = array_of(image.dataobj)
    except (nibabel.filebasedimages.ImageFileError, EOFError) as error:
        raise ValueError(f"{source} cannot be read as a NIfTI file: {error}") from None
    if values.ndim > 4:  # A vector for each voxel lies on the fifth axis.
        values = values.reshape(*values.shape[:3], -1)
    return values, image.affine, any(image.header.get(x, 0) for x in ("qform_code", "sform_code"))


def _is_identity(affine: Any) -> bool:
    import numpy

    return bool((affine == numpy.eye(4)).all())


def _mask_for(source: Any, shape: tuple[int, ...], affine: Any) -> Any:
    import numpy

    mask, own, is_oriented = _loaded(source)
    if [n for n in mask.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"the mask has shape {mask.shape}, but its Scan has {shape}")
    if affine is not None and is_oriented and not numpy.allclose(own, affine, atol=0.01):
        raise ValueError("the mask lies on another grid than its Scan; resample it to that")
    if not 0 <= mask.min() <= mask.max() < 1 << 16 or (mask.dtype.kind == "f" and (mask % 1).any()):
        raise ValueError(
            "a mask holds whole numbers from 0 to 65535; take the argmax, or a threshold"
        )
    return mask.reshape(shape).astype("u1" if mask.max() < 256 else "<u2")


def _upright(values: Any, mask: Any, spacing: list[float], affine: Any) -> tuple[Any, Any, Any]:
    with needs_extra("turning a Scan upright"):
        from nibabel import orientations

    turn = orientations.ornt_transform(
        orientations.io_orientation(affine), orientations.axcodes2ornt(_TOWARDS)
    )
    values = orientations.apply_orientation(values.transpose(1, 2, 3, 0), turn).transpose(
        3, 0, 1, 2
    )
    mask = None if mask is None else orientations.apply_orientation(mask, turn)
    return values, mask, [spacing[at] for at in turn[:, 0].argsort()]


def _narrowed(values: Any) -> Any:
    """In the smallest type of a browser that keeps the values."""
    import numpy

    if values.dtype.kind != "f" or (numpy.rint(values) == values).all():
        least, greatest = values.min(), values.max()
        for dtype in ("u1", "<i2", "<u2"):
            if numpy.iinfo(dtype).min <= least and greatest <= numpy.iinfo(dtype).max:
                return values.astype(dtype, order="C")
    return values.astype("<f4", order="C")
