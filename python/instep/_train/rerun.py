"""What `check=True` notes of a micro-batch's two runs, and the message if they differ."""

from typing import Any

from torch import Tensor

from instep._torch import objects
from instep._torch.pytree import tree_map_only


class Log:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], list[str]] = {}

    def note(self, micro_batch: int, what: str, value: Any) -> None:
        digest = tree_map_only(Tensor, lambda each: objects.checksum(each.to_dense()), value)
        self._entries.setdefault((micro_batch, what), []).append(repr(digest))

    def require_same(self, other: "Log") -> None:
        for key in {**self._entries, **other._entries}:
            if self._entries.get(key) != other._entries.get(key):
                raise ValueError(
                    f"check=True ran micro-batch {key[0]} twice, and {key[1]} differed. So it "
                    "depends on something that instep does not restore, such as a counter, a list "
                    "or an iterator. Keep that in a module, as a number or a buffer"
                )
