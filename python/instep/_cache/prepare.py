"""Builds a cached dataset on all ranks, each source once."""

import contextlib
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from instep import _core
from instep._cache.cache import CacheWriter, entry_path, intact
from instep._cache.entries import Summary
from instep._cache.prepared import Prepared
from instep._cache.records import encode
from instep._cache.sources import EntryNames, Source, digest, list_sources, version_text
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.watch import Watch
from instep._job.lookup import Group, communicator_of
from instep._model.generators import Generators
from instep._support import checks, files, rng

_NAME = "prepare"
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class _Survey(NamedTuple):
    """What one host finds in its folder."""

    names: list[str]
    """Of each source's entry."""
    found: dict[str, Summary]

    def missing(self) -> list[int]:
        """The first source of each entry that is not there."""
        first = {name: at for at, name in reversed(list(enumerate(self.names)))}
        return sorted(at for name, at in first.items() if name not in self.found)


def prepare(
    sources: Iterable[Any],
    fn: Callable[[Any], Iterable[Any]],
    *,
    cache: str | os.PathLike[str],
    version: Any,
    allow_pickle: bool = False,
    progress: bool = True,
    group: Group = None,
) -> Prepared:
    """Builds a dataset on all ranks, each source once, and keeps it in a folder. Collective.

    Ranks take the next source as they come free, however long that takes. A later call builds only
    the sources that are new, damaged, or name a file or folder that has changed. The random
    draws of `fn` depend only on the source and `version`.

    Args:
        sources: The same list on every rank, of paths, numbers, tuples, dicts and so on.
        fn: `fn(source)` yields that source's samples: tensors (MONAI's too), arrays, numbers and
            strings, in plain containers, named tuples or dataclasses. It makes no collective call.
        cache: A folder, made if missing. Hosts and other jobs may share it.
        version: Any JSON value; another one builds all anew. Put `fn`'s settings in it, since
            instep does not look at `fn`'s code.
        allow_pickle: Admits any other sample, and with it code from the cache.
        progress: Whether to show a progress bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        A map-style dataset of all samples in source order. Its `counts` lists each source's number
        of samples, and its `folder` holds this version's files.

    Raises:
        TypeError: An argument or a sample is of a wrong type.
        ValueError: A sample is past a limit of size or nesting, the cache is of a newer instep, or
            hosts' own caches differ in their counts.
        OSError: The cache cannot be written. Finished sources are kept, as after an error in `fn`.
        instep.RemoteError: Another rank raised.
        instep.MismatchError: The ranks differ in `sources` or `version`.

    Notes:
        - Every path, string or `bytes` in a source is tried as a path, at any depth. A file counts
          by its size and time, and a folder by all that lies below it, through links too. Left out
          are the cache itself, a dict's keys without a "/", and strings of only dots and slashes
          inside a source.
        - Without pickle it stores dense tensors, which come back on the CPU; arrays that hold no
          objects; a MetaTensor with its affine, metadata and applied transforms; Python's plain
          values and containers, `range`, `slice`, `Path` and `torch.Size`; and named tuples,
          dataclasses and enums from the top of a module. The reader must have imported that module,
          and no constructor is called.
        - Hosts share a cache if they see each other's files in it, and the same sizes and times on
          the sources. Other jobs are never awaited; if two build a source, both use the first
          entry. A complete cache may be read-only.
        - Reading a damaged sample is a ValueError, and the next call builds its source again.
        - Before a job is set up it acts alone, so a dataset's constructor may call it before
          Lightning starts its other processes.
    """
    comm = communicator_of(group)
    with comm.agree(_NAME) as call:
        checks.function("fn", fn)
        checks.folder("cache", cache)
        generators = Generators(fn)
        listed = [Source(each) for each in list_sources(sources)]
        text = version_text(version)
        folder = Path(cache).expanduser().resolve() / digest([text.encode()])
        files.make_folder(folder)
        identity = folder.stat()
        order = digest(source.identity.encode() for source in listed)
        call.terms.update(sources=len(listed), sources_in_order=order[:8], version=text)
    survey = _survey(comm, folder, (identity.st_dev, identity.st_ino), listed)

    def records(at: int) -> Iterator[list[Any]]:
        rng.seed_all(seed := rng.derive_seed(text, listed[at].identity))
        generators.seed(seed)
        return _records_of(fn, listed[at].value, allow_pickle)

    with comm.agree(_NAME) as anywhere:
        anywhere.flag = bool(survey.missing())
    if anywhere.flag:
        with rng.kept(), generators.kept():
            survey.found.update(_build(comm, folder, survey, records, progress))
    summaries = [survey.found[name] for name in survey.names]
    labels = [_brief.repr(source.value) for source in listed]
    dataset = Prepared(folder, survey.names, summaries, labels, allow_pickle)
    _require_equal_counts(comm, dataset.counts, labels)
    return dataset


def _survey(
    comm: Communicator, folder: Path, identity: tuple[int, int], sources: list[Source]
) -> _Survey:
    """The ranks of a host that have the same folder split the work, and get the same answer."""
    host = next(ranks[0] for ranks in comm.core.hosts if comm.rank in ranks)
    places = comm.all_gather(_NAME, (host, identity))
    peers = [rank for rank, place in enumerate(places) if place == places[comm.rank]]
    with comm.agree(_NAME):
        own = sources[peers.index(comm.rank) :: len(peers)]
        names = list(map(EntryNames(folder).of, own))
        found = {name: summary for name in names if (summary := intact(entry_path(folder, name)))}
    parts = _exchange(comm, peers, (names, found))
    survey = _Survey([""] * len(sources), {})
    for start, (names, found) in enumerate(parts):
        survey.names[start :: len(peers)] = names
        survey.found.update(found)
    return survey


def _exchange(comm: Communicator, peers: list[int], value: Any) -> list[Any]:
    """All-gathers within each of the sets into which the ranks fall."""
    if len(set(comm.all_gather(_NAME, peers[0]))) == 1:
        return comm.all_gather(_NAME, value)
    values = comm.all_to_all(_NAME, [value if rank in peers else None for rank in range(comm.size)])
    return [values[rank] for rank in peers]


def _build(
    comm: Communicator,
    folder: Path,
    survey: _Survey,
    records: Callable[[int], Iterator[list[Any]]],
    progress: bool,
) -> dict[str, Summary]:
    """The ranks that share a folder work through one queue."""
    with contextlib.ExitStack() as stack:
        with comm.agree(_NAME):
            writer = stack.enter_context(contextlib.closing(CacheWriter(folder)))
            writer.remove_orphans()
        owners = _find_sharing(comm, writer, survey)
        owner = owners[comm.rank]
        peers = [rank for rank in range(comm.size) if owners[rank] == owner]
        # Another job may have finished a source between two hosts' surveys.
        missing = sorted(set().union(*_exchange(comm, peers, survey.missing())))
        total = sum(comm.all_gather(_NAME, len(missing) if comm.rank == owner else 0))
        queue = _core.WorkQueue(comm.core, len(missing), owner, f"{_NAME}()")
        watch, built = Watch(comm, _NAME), {}
        with Progress(comm, _NAME, total, progress) as bar, comm.agree(_NAME), watch:
            for at in _claim(queue, missing, survey.names, writer, watch):
                name = survey.names[at]
                built[name] = writer.store(name, records(at))
                bar.advance()
    return {name: each for part in _exchange(comm, peers, built) for name, each in part.items()}


def _claim(
    queue: _core.WorkQueue,
    missing: list[int],
    names: list[str],
    writer: CacheWriter,
    watch: Watch,
) -> Iterator[int]:
    """Sources that another job is building come last. It is never awaited: it may be stopped."""
    deferred = []
    while not watch.another_failed() and (item := queue.next()) is not None:
        at = missing[item]
        if writer.claim(names[at]) is False:
            deferred.append(at)
        else:
            yield at
            writer.release(names[at])
    for at in deferred:
        if not watch.another_failed():
            yield at


def _find_sharing(comm: Communicator, writer: CacheWriter, survey: _Survey) -> list[int]:
    """For each rank, the lowest that wants the same entries and whose files it sees."""
    token, wanted = files.unique_name(), digest(name.encode() for name in survey.names)
    with contextlib.ExitStack() as stack:
        with comm.agree(_NAME):
            stack.enter_context(writer.scratch(token))
        everyone = comm.all_gather(_NAME, (token, wanted))
        with comm.agree(_NAME):
            seen = (
                rank
                for rank, (theirs, wants) in enumerate(everyone)
                if wants == wanted and writer.sees_scratch(theirs)
            )
            owner = next(seen, comm.rank)
    return comm.all_gather(_NAME, owner)


def _records_of(
    fn: Callable[[Any], Iterable[Any]], source: Any, allow_pickle: bool
) -> Iterator[list[Any]]:
    name = f"a sample of the source {_brief.repr(source)}"
    try:
        samples = fn(source)
        if isinstance(samples, (str, bytes, Mapping)) or not (
            isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        ):
            raise TypeError(f"fn must yield samples, but it returned {type(samples).__name__}")
        for sample in samples:
            yield encode(sample, name, allow_pickle)
    except Exception as error:
        if hasattr(error, "add_note"):  # From Python 3.11.
            error.add_note(f"while preparing the source {_brief.repr(source)}")
        raise


def _require_equal_counts(comm: Communicator, counts: list[int], labels: list[str]) -> None:
    leading = comm.broadcast(_NAME, counts)
    odd = next(((at, count) for at, count in enumerate(counts) if count != leading[at]), None)
    for rank, difference in enumerate(comm.all_gather(_NAME, odd)):
        if difference is not None:
            at, count = difference
            raise ValueError(
                f"the source {labels[at]} has {leading[at]} samples in rank 0's cache, but {count} "
                f"in rank {rank}'s. Where hosts do not share the cache, their files must be equal "
                "and fn deterministic; then pass a new version."
            )
