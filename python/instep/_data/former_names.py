"""Pickles name their classes' modules, so those of release 0.1 must still be found."""

import sys

from instep import _data
from instep._data import batches, entries, loader, prepared, shard_sampler


def register() -> None:
    sys.modules.update(
        {
            "instep._loading": _data,
            "instep._loading._loader": loader,
            "instep._loading._sampler": shard_sampler,
            "instep._loading._steps": batches,
            "instep._preparing": _data,
            "instep._preparing._entries": entries,
            "instep._preparing._prepared": prepared,
        }
    )
