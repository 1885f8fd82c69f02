"""Pickles name their classes' modules, so those of earlier releases must still be found."""

import sys
from types import ModuleType

from instep._cache import entries, prepared
from instep._loading import batches, loader, position, shard_sampler


class _Unused:
    """In place of a part that a Loader now makes anew when it is unpickled."""


def _module(**members: type) -> ModuleType:
    module = ModuleType(__name__)
    vars(module).update(members)
    return module


def register() -> None:
    former = {
        "instep._loading._loader": _module(
            Loader=loader.Loader, _Pass=position.Pass, _Batches=_Unused
        ),
        "instep._loading._sampler": shard_sampler,
        "instep._loading._steps": _module(SamplerOrder=batches.SamplerOrder, Steps=_Unused),
        "instep._preparing": _module(),
        "instep._preparing._entries": entries,
        "instep._preparing._prepared": prepared,
    }
    sys.modules.update(former)
