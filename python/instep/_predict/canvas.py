"""One volume's outputs under construction: each rank's tiles, and the root's whole."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from instep._predict.heads import Head, Heads, with_metadata
from instep._predict.pieces import dense_tensor, room_for
from instep._predict.tiles import Blend, Piece, Tiling, weights_of
from instep._predict.window_batches import Plan

Post = Callable[[Tensor], Any] | Mapping[Any, Callable[[Tensor], Any]] | None

_OWNER_STRIDE = 5  # About a window's tiles along an axis, so that they have different owners.


class Finished(NamedTuple):
    volume: int
    head: int
    tile: tuple[int, ...]
    values: Tensor


class Share(NamedTuple):
    """A piece of one head of one window of a batch, and the rank that blends it."""

    window: int
    head: int
    piece: Piece
    owner: int


class Canvas:
    def __init__(
        self, plan: Plan, heads: Heads, owners: list[int], gaussian: bool, post: Post
    ) -> None:
        self.plan, self.heads, self._owners = plan, heads, owners
        if isinstance(post, Mapping) and (odd := set(post) - {head.key for head in heads.each}):
            raise plan.place.unfit(f"post has the key {odd.pop()!r}, but fn returned {heads}")
        self._posts = [post.get(h.key) if isinstance(post, Mapping) else post for h in heads.each]
        self._tilings = [Tiling(plan, head) for head in heads.each]
        weights = weights_of(tuple(plan.core), heads, gaussian)
        self._blends = [
            Blend(*each, not gaussian)
            for each in zip(self._tilings, heads.each, weights, strict=True)
        ]
        self._outputs: dict[int, Tensor] = {}
        self.missing = sum(tiling.count for tiling in self._tilings)
        """The tiles that have yet to be pasted."""

    def shares(self, batch: int) -> Iterator[Share]:
        """In the order of blending."""
        for window, indices in enumerate(self.plan.windows_of(batch)):
            for head, tiling in enumerate(self._tilings):
                for piece in tiling.pieces(indices):
                    turn = 0
                    for index in piece.tile:
                        turn = turn * _OWNER_STRIDE + index
                    owner = self._owners[(turn + self.plan.place.volume) % len(self._owners)]
                    yield Share(window, head, piece, owner)

    def blend(self, share: Share, values: Tensor) -> Finished | None:
        if (tile := self._blends[share.head].add(share.piece, values)) is None:
            return None
        if (post := self._posts[share.head]) is not None:
            tile = self._checked(post(tile), list(tile.shape))
        return Finished(self.plan.place.volume, share.head, share.piece.tile, tile)

    def paste(self, finished: Finished) -> None:
        """On the root."""
        tiling, values = self._tilings[finished.head], finished.values
        channels = values.shape[: -len(tiling.space)]
        if finished.head not in self._outputs:
            self._outputs[finished.head] = room_for(values.dtype, *channels, *tiling.space)
        output = self._outputs[finished.head]
        if (values.dtype, channels) != (output.dtype, output.shape[: -len(tiling.space)]):
            raise self.plan.place.unfit(
                "post must return the same dtype and channels for each part of a volume, but it "
                f"returned {values.dtype}{list(channels)} after "
                f"{output.dtype}{list(output.shape[: -len(tiling.space)])}"
            )
        output[(slice(None),) * len(channels) + tiling.box(finished.tile)] = values
        self.missing -= 1

    def whole(self) -> Any:
        outputs = [self._output(at, head) for at, head in enumerate(self.heads.each)]
        return self.heads.packed(outputs)

    def _output(self, at: int, head: Head) -> Tensor:
        return with_metadata(self.plan, head, self._outputs.pop(at))

    def _checked(self, result: Any, shape: list[int]) -> Tensor:
        try:
            values = dense_tensor("post's result", result)
        except TypeError as error:
            raise self.plan.place.unfit(str(error)) from None
        if list(values.shape[1 - len(shape) :]) != shape[1:]:
            raise self.plan.place.unfit(
                "post must map scores of shape (channels, *space) voxel by voxel, but it turned "
                f"{shape} into {list(values.shape)}"
            )
        return values.cpu().clone() if values.is_cpu else values.cpu()  # post may reuse its memory.
