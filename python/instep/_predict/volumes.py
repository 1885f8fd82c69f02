"""The root's volumes under construction. The core tracks the pieces; this holds the memory."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from instep import _core
from instep._loading import sampling
from instep._predict.pieces import Label, room_for
from instep._predict.stream import Unfit
from instep._support import checks

_HELD, _REPEATED, _TAKEN, _COMPLETES = range(4)  # The core's Assembly::Verdict.
_GAPS_SHOWN = 5
# How far rounding may move a piece, relative to its norm. GPUs multiply float32 with 11 bits.
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-3}
_STEPS_OF_ROUNDING = 4  # For narrower floats.


def checked_sizes(sizes: Any) -> dict[Hashable, int]:
    listed = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(listed, (Mapping, list, tuple)):
        raise TypeError(f"sizes must map each key to its count of pieces, not be {sizes!r}")
    items = listed.items() if isinstance(listed, Mapping) else enumerate(listed)
    return {
        sampling.plain_key(key): checks.integer(f"sizes[{key!r}]", size, 0) for key, size in items
    }


class Volumes:
    def __init__(self, ranks: int, sizes: dict[Hashable, int] | None) -> None:
        self._assembly = _core.Assembly(ranks)
        self._sketches = _core.Sketches()
        self._sizes = sizes
        self._numbers = {
            key: self._assembly.add_volume(size) for key, size in (sizes or {}).items()
        }
        self._first: dict[Hashable, Label] = {}
        self._stacks: dict[Hashable, Tensor] = {}  # With sizes, pieces go straight to their place.
        self._loose: dict[Hashable, list[Tensor]] = {}
        self.whole: list[tuple[Hashable, Tensor]] = []
        self.taken = 0

    def offer(self, rank: int, label: Label, fill: Callable[[Tensor], object]) -> bool:
        """Has `fill` write the piece to its place. False if its rank must wait."""
        key, number = label.key, self._number_of(label)
        verdict = self._assembly.offer(rank, number, label.position)
        if verdict == _HELD:
            return False
        first = self._first.setdefault(key, label)
        if (label.dtype, label.shape) != (first.dtype, first.shape):
            difference = f"{_describe(first)}, but {_describe(label)}"
            raise Unfit(f"the pieces of {key!r} cannot be stacked: {difference}")
        room = room_for(label.dtype, *label.shape) if verdict == _REPEATED else self._place(label)
        fill(room)
        if not self._sketches.agrees_with_first(number, label.position, *_comparable(room)):
            raise Unfit(
                f"{key!r} has two pieces with index {label.position}, and they differ. Give each "
                "volume a key of its own. If predictions are random, make each only once, with "
                "instep.ShardSampler"
            )
        self.taken += verdict != _REPEATED
        if verdict == _COMPLETES:
            self.whole.append((key, self._stacks.pop(key)))
        return True

    def finish(self, rank: int) -> None:
        self._assembly.finish(rank)

    def require_no_gaps(self) -> None:
        keys, gaps = list(self._numbers), self._assembly.gaps()
        texts = [
            f"{keys[volume]!r} lacks index {first}" + (f" and {count - 1} more" * (count > 1))
            for volume, first, count in gaps[:_GAPS_SHOWN]
        ]
        if len(gaps) > _GAPS_SHOWN:
            texts.append(f"{len(gaps) - _GAPS_SHOWN} more keys are not whole")
        if texts:
            raise Unfit(f"pieces are missing: {'; '.join(texts)}")

    def allocate_the_rest(self) -> None:
        """While a failure can still reach the other ranks. Pages are used only once written."""
        for key, pieces in self._loose.items():
            self._stacks[key] = room_for(pieces[0].dtype, len(pieces), *pieces[0].shape)

    def stack_the_rest(self) -> Iterator[tuple[Hashable, Tensor]]:
        """Those without sizes, in an order that does not depend on when the pieces came."""
        keys: list[Any] = list(self._loose)
        try:
            keys = sorted(keys)
        except TypeError:
            keys = sorted(keys, key=repr)
        for key in keys:
            yield key, self._stack(key)

    def _place(self, label: Label) -> Tensor:
        key = label.key
        if self._sizes is None:
            self._loose.setdefault(key, []).append(room_for(label.dtype, *label.shape))
            return self._loose[key][-1]
        if key not in self._stacks:
            self._stacks[key] = room_for(label.dtype, self._sizes[key], *label.shape)
        return self._stacks[key][label.position]

    def _stack(self, key: Hashable) -> Tensor:
        pieces, order = self._loose.pop(key), self._assembly.order(self._numbers[key])
        return torch.stack([pieces[at] for at in order], out=self._stacks.pop(key))

    def _number_of(self, label: Label) -> int:
        key = label.key
        if self._sizes is None:
            if key not in self._numbers:
                self._numbers[key] = self._assembly.add_volume(None)
        elif key not in self._sizes:
            raise Unfit(f"there is a piece of {key!r}, but sizes has no such key")
        elif label.position >= self._sizes[key]:
            raise Unfit(
                f"{key!r} has a piece with index {label.position}, "
                f"but its size is {self._sizes[key]}"
            )
        return self._numbers[key]


def _comparable(piece: Tensor) -> tuple[Tensor, float]:
    """As the core's sketches take it, and its tolerance."""
    if piece.is_complex():
        piece = torch.view_as_real(piece)
    if not piece.is_floating_point():
        return piece, 0
    if piece.dtype in _ROUNDING:
        return piece, _ROUNDING[piece.dtype]
    return piece.float(), min(_STEPS_OF_ROUNDING * torch.finfo(piece.dtype).eps, 0.125)


def _describe(label: Label) -> str:
    return f"index {label.position} is {label.dtype}{list(label.shape)}"
