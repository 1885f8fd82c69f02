"""The dataset that prepare() returns."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from instep._cache import cache, entries, records, versions
from instep._cache.entries import Summary
from instep._support import files, limits

_STATE_VERSION = 1


class Prepared(Dataset[Any]):
    """What `prepare` returns: a map-style dataset that reads a sample when it is asked for.

    All of it is local. It works in forked and spawned loader workers. While it lives,
    `instep cache` does not remove its folder.

    Attributes:
        counts: The number of samples of each source, in source order.
        folder: The folder inside the cache that holds this version's files.
    """

    __module__ = "instep"

    def __init__(
        self,
        folder: Path,
        names: Sequence[str],
        summaries: Sequence[Summary],
        sources: Sequence[str],
        allow_pickle: bool,
    ) -> None:
        self.folder = folder
        self.counts = [summary.samples for summary in summaries]
        self._names, self._summaries, self._sources = names, summaries, sources
        self._starts = [0, *itertools.accumulate(self.counts)]
        self._allow_pickle = allow_pickle
        self._lease = versions.lease(folder)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that no class but this one has to keep its name."""
        state = {name: value for name, value in vars(self).items() if name != "_lease"}
        state.update(folder=str(self.folder), _summaries=list(map(tuple, self._summaries)))
        return {"version": _STATE_VERSION, "attributes": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_names" not in state:  # Otherwise it has no version, and is the attributes themselves.
            files.require_version("the pickled Prepared", state["version"], _STATE_VERSION)
            state = state["attributes"]
        vars(self).update(state)
        self.folder = Path(state["folder"])
        self._summaries = [Summary(*each) for each in state["_summaries"]]
        self._lease = versions.lease(self.folder)

    def __len__(self) -> int:
        """The number of samples of all sources."""
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """A new copy of that sample; a negative `index` counts from the end.

        Raises:
            IndexError: There is no such sample.
            ValueError: Its file is gone or damaged, which the next `prepare` mends; or it holds a
                pickle that was not allowed, or a class that has not been imported.
        """
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is outside the {len(self)} prepared samples")
        index %= len(self)
        at = bisect.bisect_right(self._starts, index) - 1
        number, path = index - self._starts[at], cache.entry_path(self.folder, self._names[at])
        try:
            with limits.SAMPLE.guard("it"):
                with files.naming(path):
                    record = entries.read_record(path, self._summaries[at], number)
                return records.decode(record, self._allow_pickle)
        except FileNotFoundError:
            problem = "it was deleted; call prepare() again to rebuild it"
        except entries.Replaced:
            problem = "it is damaged or was replaced; call prepare() again"
        except entries.Damaged:
            problem = "it is damaged; call prepare() again to rebuild it"
            try:
                Path(cache.damage_mark(path)).touch()
            except OSError:
                problem = "it is damaged; delete it and call prepare() again"
        except ValueError as error:
            problem = str(error)
        except (TypeError, LookupError, RuntimeError, OverflowError) as error:
            problem = f"its content makes no sample ({error!r})"
        raise ValueError(
            f"cannot read sample {number} of source {self._sources[at]} from {path}: {problem}"
        )
