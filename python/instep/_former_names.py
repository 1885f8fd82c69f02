"""Pickles name their classes' modules, so those of earlier releases must still be found."""

import sys
from types import ModuleType
from typing import Any

from instep._cache import entries, prepared
from instep._loading.loader import Loader
from instep._loading.shard_sampler import ShardSampler
from instep._train.steps import Steps


class _Part:
    """In place of a loader's private class. It reads like the dict that is stored today."""

    def keys(self) -> Any:
        return vars(self).keys()

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def register() -> None:
    cache = {"Prepared": prepared.Prepared, "Summary": entries.Summary}
    former: dict[str, dict[str, Any]] = {
        "_loading._loader": {"Loader": Loader, "_Pass": _Part, "_Batches": _Part},
        "_loading._sampler": {"ShardSampler": ShardSampler},
        "_loading._steps": {"SamplerOrder": _Part, "Steps": _Part},
        "_preparing": {},
        "_preparing._entries": cache,
        "_preparing._prepared": cache,
        "_comm.shared": {"Pool": _Part},
        "_data": {},
        "_data.batches": {"SamplerOrder": _Part},
        "_data.entries": cache,
        "_data.loader": {"Loader": Loader},
        "_data.position": {"Pass": _Part},
        "_data.prepared": cache,
        "_data.shard_sampler": {"ShardSampler": ShardSampler},
        "_step": {},
        "_step.steps": {"Steps": Steps},
    }
    for name, members in former.items():
        module = sys.modules[f"instep.{name}"] = ModuleType(f"instep.{name}")
        vars(module).update(members)
