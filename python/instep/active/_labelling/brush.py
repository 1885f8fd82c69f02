"""Masks as Label Studio's brush has them: a run-length code of RGBA pixels for each region.

The code is a stream of bits: the number of bytes (32 bits), the bits of a value less one (5), and
four widths of a length, each less one (4 each). A run is a flag for a repeated value (1), the
choice of a width (2), its length less one, and then one value or all of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from instep._support import limits

_WIDTHS = (3, 4, 8, 16)
_RGBA = 4


def regions(mask: Tensor, size: Sequence[int], classes: list[str]) -> list[dict[str, Any]]:
    """One for each class but the first, stretched to the image's height and width."""
    mask = nn.functional.interpolate(mask[None, None].float(), size, mode="nearest-exact")[0, 0]
    shape = {"original_height": size[0], "original_width": size[1], "image_rotation": 0}
    values = [
        {"format": "rle", "rle": _encoded(mask == index), "brushlabels": [classes[index]]}
        for index in mask.unique().int().tolist()
        if 0 < index < len(classes)
    ]
    return [{"type": "brushlabels", **shape, "value": value} for value in values]


def mask_of(result: list[dict[str, Any]], size: Sequence[int], classes: list[str]) -> Tensor:
    """The index of each pixel's class. Where regions overlap, the later one counts."""
    limits.JOURNAL_LINE.check(8 * size[0] * size[1], "its mask")
    mask = torch.zeros(*size, dtype=torch.int64, device="cpu")
    for region in result:
        value = region.get("value", {})
        if "rle" not in value:
            raise ValueError(f"it has {region.get('type')!r}, but only the brush gives a mask")
        if len(names := value.get("brushlabels", ())) != 1 or names[0] not in classes:
            raise ValueError(f"a region needs one of the classes, but has {list(names)}")
        if [region["original_height"], region["original_width"]] != list(size):
            raise ValueError("a region was drawn on an image of another size")
        opacity = _decoded(value["rle"], mask.numel() * _RGBA)[_RGBA - 1 :: _RGBA].view(*size)
        # A stroke's edge fades, and is painted where it is more than half as opaque as its middle.
        mask[opacity > opacity.max() // 2] = classes.index(names[0])
    return mask


def _encoded(is_painted: Tensor) -> list[int]:
    parts = [f"{is_painted.numel() * _RGBA:032b}{7:05b}", *(f"{n - 1:04b}" for n in _WIDTHS)]
    values, counts = is_painted.flatten().unique_consecutive(return_counts=True)
    longest = 1 << _WIDTHS[-1]
    for value, count in zip(values.tolist(), (counts * _RGBA).tolist(), strict=True):
        for length in (min(longest, count - start) for start in range(0, count, longest)):
            choice = next(at for at, width in enumerate(_WIDTHS) if length <= 1 << width)
            parts.append(f"1{choice:02b}{length - 1:0{_WIDTHS[choice]}b}{255 * value:08b}")
    bits = "".join(parts)
    bits += "0" * (-len(bits) % 8)
    return list(int(bits, 2).to_bytes(len(bits) // 8, "big"))


def _decoded(code: list[int], size: int) -> Tensor:
    bits, place = f"{int.from_bytes(bytes(code), 'big'):0{8 * len(code)}b}", 0

    def take(count: int) -> int:
        nonlocal place
        if (place := place + count) > len(bits):
            raise ValueError("a region's code is cut short")
        return int(bits[place - count : place], 2)

    if (take(32), take(5) + 1) != (size, 8):
        raise ValueError("a region's code does not fit the image")
    widths, data = [take(4) + 1 for _ in _WIDTHS], bytearray()
    while len(data) < size:
        is_repeated, length = take(1), take(widths[take(2)]) + 1
        data += (
            bytes([take(8)]) * length if is_repeated else take(8 * length).to_bytes(length, "big")
        )
    return torch.frombuffer(data, dtype=torch.uint8, count=size)
