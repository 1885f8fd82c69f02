"""Builds a cached dataset on all ranks, each source once."""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from instep import _core
from instep._cache import making, versions
from instep._cache.access import Access
from instep._cache.cache import CacheWriter, entry_path
from instep._cache.entries import Summary
from instep._cache.fingerprint import fingerprint_of, forgive_changes
from instep._cache.inputs import Opened
from instep._cache.prepared import Prepared
from instep._cache.records import digest
from instep._cache.sources import EntryNames, Source, list_sources, version_text
from instep._comm.communicator import Communicator
from instep._comm.progress import Progress
from instep._comm.watch import Watch
from instep._job import surviving
from instep._job.lookup import Group, communicator_of
from instep._model.ddp import without_ddp, wrappers_among
from instep._model.generators import Generators
from instep._support import checks, files, rng

_NAME = "prepare"


class _Survey(NamedTuple):
    """What one host finds in its folder."""

    names: list[str]
    """Of each source's entry."""
    found: dict[str, Summary]
    changed: list[str]
    """For each outdated entry, a file that `fn` opened and that has changed."""

    def missing(self) -> list[int]:
        """The first source of each entry that is not there."""
        first = {name: at for at, name in reversed(list(enumerate(self.names)))}
        return sorted(at for name, at in first.items() if name not in self.found)


@surviving.repeated
def prepare(
    sources: Iterable[Any],
    fn: Callable[[Any], Any],
    *,
    cache: str | os.PathLike[str],
    version: Any = None,
    watch_fn: bool = True,
    allow_pickle: bool = False,
    progress: bool = True,
    group: Group = None,
) -> Prepared:
    """Builds a dataset on all ranks, each source once, and keeps it in a folder. Collective.

    Ranks take the next source as they come free, however long that takes. A later call builds only
    the sources that are new or damaged, or whose files have changed: those that they name, and
    those that `fn` opened. It builds all if `fn` has changed, and prints what did. The random
    draws of `fn` depend only on the source and `version`.

    Args:
        sources: The same list on every rank, of paths, numbers, tuples, dicts and so on.
        fn: `fn(source)` yields that source's samples, or returns a list of them: tensors (MONAI's
            too), arrays, numbers and strings, in containers or dataclasses. A tensor, array, tuple
            or dict that it returns is one sample. instep's calls act alone in it, as in a plain
            process, and torch's collectives are refused.
        cache: A folder, made if missing. Hosts and other jobs may share it.
        version: Any JSON value; another one builds all anew. For what instep cannot see.
        watch_fn: Whether a change of `fn` builds all anew. If not, this version's latest entries
            serve, and only `version` and files count.
        allow_pickle: Admits any other sample, and with it code from the cache.
        progress: Whether to show a progress bar on a terminal.
        group: A torch process group; by default all ranks.

    Returns:
        A map-style dataset of all samples in source order. Its `counts` lists each source's number
        of samples, and its `folder` holds this version's files.

    Raises:
        TypeError: An argument or a sample is of a wrong type.
        ValueError: A sample is past a limit of size or nesting, the cache is of a newer instep,
            hosts' own caches differ in their counts, or `fn` uses a sharded model or a collective.
        OSError: The cache cannot be written. Finished sources are kept, as after an error in `fn`.
        instep.RemoteError: Another rank raised.
        instep.MismatchError: The ranks differ in `sources`, `version` or a model's weights.

    Notes:
        - Every path, string or `bytes` in a source is tried as a path, at any depth. A file counts
          by its size and time, and a folder by all that lies below it, through links too. Left out
          are the cache itself, a dict's keys without a "/", and strings of only dots and slashes
          inside a source.
        - `fn` counts as it is on rank 0: by its code, that of your functions and classes which it
          uses, and the values that these read, such as settings, transforms and weights. An
          installed library counts by name. Comments, layout, annotations, the Python version,
          devices, ranks and random generators do not count, nor does what `fn` changes as it runs.
          Code without a source file counts by its bytecode.
        - A file that `fn` opens from Python to read counts by its content, or from 256 MiB by its
          size and time. Left out are libraries' and the system's files, and those that `fn` writes.
        - An entry can be read only by users who can read all those files. Where an access control
          list decides that, only by its owner.
        - A model that `fn` refers to gets rank 0's buffers, and a DDP wrapper does not communicate.
        - Without pickle it stores dense tensors, which come back on the CPU; arrays that hold no
          objects; a MetaTensor with its affine, metadata and applied transforms; Python's plain
          values and containers, `range`, `slice`, `Path` and `torch.Size`; any other mapping, as a
          dict; and named tuples, dataclasses and enums from the top of a module. The reader must
          have imported that module, and no constructor is called.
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
        generators, models = Generators(fn), making.models_of(fn)
        if comm.size > 1:
            making.refuse_sharded(models)
        listed = [Source(each) for each in list_sources(sources)]
        text, root = version_text(version), Path(cache).expanduser().resolve()
        order = digest(source.identity.encode() for source in listed)
        call.terms.update(sources=len(listed), sources_in_order=order[:8], version=text)
        call.terms["watch_fn"] = bool(watch_fn)
    making.align(comm, _NAME, models)
    with comm.agree(_NAME):
        own = fingerprint_of(fn) if watch_fn and comm.rank == 0 else None
    fingerprint = comm.broadcast(_NAME, own)
    with comm.agree(_NAME):
        folder, _lease = versions.choose(root, text, fingerprint)
        identity = folder.stat()
    survey = _survey(comm, folder, (identity.st_dev, identity.st_ino), listed)

    def make(writer: CacheWriter, at: int) -> Summary:
        source, opened = listed[at], Opened(root)

        def records() -> Generator[list[Any], None, None]:
            rng.seed_all(seed := rng.derive_seed(text, source.identity))
            generators.seed(seed)
            with opened.recording(), making.alone(comm):
                yield from making.records_of(fn, source.value, allow_pickle)

        with contextlib.closing(records()) as made:
            return writer.store(
                survey.names[at],
                made,
                lambda: (opened.inputs(source.paths), [*source.paths, *opened.read]),
            )

    with comm.agree(_NAME) as anywhere:
        anywhere.flag = bool(survey.missing())
        if anywhere.flag and comm.rank == 0:
            _say_what_changed(folder, text, fingerprint, survey)
    if anywhere.flag:
        modules = {module for model in models.values() for module in model.modules()}
        try:
            with rng.kept(), generators.kept(), without_ddp(wrappers_among(modules)):
                survey.found.update(_build(comm, folder, survey, make, progress))
        finally:
            if own is not None:
                forgive_changes(fn, own)
    summaries = [survey.found[name] for name in survey.names]
    labels = [making.brief.repr(source.value) for source in listed]
    dataset = Prepared(folder, survey.names, summaries, labels, allow_pickle)
    _require_equal_counts(comm, dataset.counts, labels)
    return dataset


def _say_what_changed(
    folder: Path, version: str, fn: versions.Fingerprint | None, survey: _Survey
) -> None:
    if survey.changed:
        count, cause = len(survey.changed), survey.changed[0]
        cause += " and more" * (len(set(survey.changed)) > 1)
    elif fn is not None and not any(folder.glob("*.entry")):
        count, cause = len(survey.missing()), versions.change_from_before(folder, version, fn) or ""
    else:
        return
    if cause and sys.stderr is not None:
        sources = "1 source" if count == 1 else f"{count} sources"
        print(f"instep.prepare: building {sources} again, since {cause} changed", file=sys.stderr)


def _survey(
    comm: Communicator, folder: Path, identity: tuple[int, int], sources: list[Source]
) -> _Survey:
    """The ranks of a host that have the same folder split the work, and get the same answer."""
    host = next(ranks[0] for ranks in comm.core.hosts if comm.rank in ranks)
    places = comm.all_gather(_NAME, (host, identity))
    peers = [rank for rank, place in enumerate(places) if place == places[comm.rank]]
    with comm.agree(_NAME):
        own = sources[peers.index(comm.rank) :: len(peers)]
        found, access = list(map(EntryNames(folder).find, own)), Access()
        for source, (name, entry, _) in zip(own, found, strict=True):
            if entry and (paths := [*source.paths, *(each.path for each in entry.inputs)]):
                access.tighten(entry_path(folder, name), paths)
        summaries = {name: entry.summary for name, entry, _ in found if entry}
        changed = [each.changed for each in found if each.changed and not each.entry]
    parts = _exchange(comm, peers, _Survey([each.name for each in found], summaries, changed))
    survey = _Survey([""] * len(sources), {}, [])
    for start, part in enumerate(parts):
        survey.names[start :: len(peers)] = part.names
        survey.found.update(part.found)
        survey.changed.extend(part.changed)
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
    make: Callable[[CacheWriter, int], Summary],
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
                built[survey.names[at]] = make(writer, at)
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
