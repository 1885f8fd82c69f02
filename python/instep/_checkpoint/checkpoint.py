"""`save` and `load`. Rank 0 writes and reads, a few tensors at a time."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from instep._checkpoint import entries
from instep._checkpoint.folder import Reader, Writer, require_storable
from instep._comm.communicator import Communicator
from instep._job import job, surviving
from instep._job.lookup import Group, communicator_of
from instep._support import checks, files
from instep._torch import fsdp, pytree

_FILE_BYTES = 1 << 30

_Named = dict[str, Tensor]


def save(state: Mapping[str, Any], folder: str | os.PathLike[str], *, group: Group = None) -> None:
    """Writes a checkpoint that `load` reads on any number of ranks, sharded or not. Collective.

    A kill or a full disk at any moment leaves the last whole checkpoint. The one before the newest
    is kept too. Tensors are in safetensors files, a module's under its own names.

    Args:
        state: Things with a `state_dict`, such as modules, optimisers, schedules, scalers and
            `Steps`; and plain values. Of what is not sharded, rank 0's counts.
        folder: Made if it is missing. Only rank 0 needs to see it.
        group: A torch process group; by default all ranks.

    Raises:
        TypeError, ValueError: A value could not be loaded without running code; or something is
            sharded over more ranks than are calling, as inside `once`.
        OSError: The folder cannot be written. The other ranks get instep.RemoteError.
        instep.Error: A running job saves there, or another has since this one loaded.

    Notes:
        - Rank 0 writes everything. Of a sharded model it holds a file at a time, which is a rank's
          share, at most 1 GiB, or one tensor. It holds all of a ZeroRedundancyOptimizer's state.
    """
    surviving.recorded(lambda: write(communicator_of(group), "save", state, folder))


@surviving.repeated
def load(
    state: MutableMapping[str, Any], folder: str | os.PathLike[str], *, group: Group = None
) -> bool:
    """Fills `state` from the newest checkpoint in `folder`. Collective. It runs no code from there.

    Args:
        state: As for `save`. Its objects are filled, and the plain values are set in it. It may
            leave out saved objects.
        folder: Only rank 0 needs to see it.
        group: A torch process group; by default all ranks.

    Returns:
        False if nothing has been saved there.

    Raises:
        ValueError: The checkpoint is damaged, of a newer instep, or does not fit `state`; no
            module or optimiser has changed then. The other ranks may get instep.RemoteError.
    """
    comm = communicator_of(group)
    if (found := read(comm, "load", state, folder)) is not None:
        with comm.agree("load"):
            entries.fill_all(state, found)
    return found is not None


def write(comm: Communicator, name: str, state: Mapping[str, Any], folder: Any) -> None:
    entries.prepare(comm, name, state)
    is_root, locks = comm.rank == 0, job.current().member is None  # There, the writer changes.
    with contextlib.ExitStack() as stack:
        with comm.agree(name) as call:
            path, index, plans = checks.folder("folder", folder), {}, {}
            for key, value in state.items():
                index[key], plans[key] = _planned(comm, name, key, value)
            everything = (
                x for plan in plans.values() for own in plan.values() for x in own.items()
            )
            call.terms["sharded"] = files.json_checksum(
                [key for key, x in everything if fsdp.is_sharded(x)]
            )
            if is_root:
                writer = stack.enter_context(contextlib.closing(Writer(path, locks=locks)))
        for key, plan in comm.broadcast(
            name, {key: list(each) for key, each in plans.items()}
        ).items():
            for file in plan:
                own = plans.get(key, {}).get(file, {})
                whole = {
                    at: x for at, each in own.items() if (x := _whole(each, is_root)) is not None
                }
                with comm.agree(name):
                    if is_root:
                        writer.add(file, whole)
                del whole
        with comm.agree(name):
            if is_root:
                for key, plan in plans.items():
                    if len(plan) > 1:
                        places = {each: file for file, own in plan.items() for each in own}
                        writer.add_map(f"{_stem(key)}.safetensors.index.json", places)
                writer.publish(index)


def read(
    comm: Communicator, name: str, state: Mapping[str, Any], folder: Any
) -> dict[str, Any] | None:
    """What was stored of `state`'s entries and of all plain ones, with this rank's parts."""
    with comm.agree(name) as call:
        path = checks.folder("folder", folder)
        call.terms["entries"] = [
            x for x in entries.checked_state(state) if entries.is_stateful(state[x])
        ]
        reader = Reader(path) if comm.rank == 0 else None
    if (index := comm.broadcast(name, reader and reader.entries)) is None:
        return None
    with comm.agree(name):
        _require_entries(path, state, index)
        wanted = [key for key, entry in index.items() if key in state or not entry["is_stateful"]]
        placers = {key: entries.placer(comm, name, state.get(key)) for key in wanted}
    found = {}
    for key in wanted:
        places, tensors = index[key]["tensors"], {}
        for file in dict.fromkeys(file for file, _ in places.values()):
            with comm.agree(name):
                whole = reader and reader.tensors(file)
            whole = comm.broadcast(name, whole)
            with comm.agree(name):
                own = ((at, each) for at, (its_file, each) in places.items() if its_file == file)
                tensors.update({at: placers[key](at, whole[each]) for at, each in own})
        found[key] = entries.joined(index[key]["outline"], tensors)
    return found


def _planned(
    comm: Communicator, name: str, key: str, value: Any
) -> tuple[dict[str, Any], dict[str, _Named]]:
    """An entry of the index, and its tensors by file. A module's tied weights are stored once."""
    tensors, build = entries.split(entries.stored_of(value, comm.rank == 0))
    outline = build(dict.fromkeys(tensors))
    if comm.rank == 0:
        require_storable(key, outline)
    names: dict[pytree.Path, str] = {}
    named: _Named = {}
    seen: dict[int, str] = {}
    for path, tensor in tensors.items():
        entries.require_group(comm, name, tensor)
        label = ".".join(map(str, path)) or key
        label += f"#{len(names)}" * (label in named)
        names[path] = seen.setdefault(id(tensor), label)
        named.setdefault(names[path], tensor)
    groups = list(_grouped(named, comm.size))
    numbers = [f"-{at + 1:05}-of-{len(groups):05}" * (len(groups) > 1) for at in range(len(groups))]
    plan = {
        f"{_stem(key)}{number}.safetensors": x for number, x in zip(numbers, groups, strict=True)
    }
    file_of = {each: file for file, own in plan.items() for each in own}
    places = {path: (file_of[each], each) for path, each in names.items()}
    return {"is_stateful": entries.is_stateful(value), "outline": outline, "tensors": places}, plan


def _grouped(named: _Named, ranks: int) -> Iterator[_Named]:
    sharded = sum(each.nbytes for each in named.values() if fsdp.is_sharded(each))
    room = min(_FILE_BYTES, sharded // ranks or _FILE_BYTES)
    group: _Named = {}
    filled = 0
    for label, tensor in named.items():
        if group and filled + tensor.nbytes > room:
            yield group
            group, filled = {}, 0
        group[label], filled = tensor, filled + tensor.nbytes
    if group:
        yield group


def _whole(tensor: Any, is_root: bool) -> Tensor | None:
    """Collective for a sharded one."""
    whole = tensor.detach().full_tensor() if fsdp.is_sharded(tensor) else tensor.detach()
    if not is_root:
        return None
    # A copy, since safetensors refuses tensors that share memory.
    return whole.to("cpu", memory_format=torch.contiguous_format, copy=True)  # type: ignore[no-any-return]


def _stem(key: str) -> str:
    is_plain = re.fullmatch(r"[a-z0-9_]{1,60}", key)
    return key if is_plain else f"entry-{files.checksum(ascii(key).encode()):08x}"


def _require_entries(folder: Path, state: Mapping[str, Any], index: Mapping[str, Any]) -> None:
    for key, value in state.items():
        if key not in index or index[key]["is_stateful"] != entries.is_stateful(value):
            kind = "object" if entries.is_stateful(value) else "plain value"
            raise ValueError(
                f"the checkpoint in {folder} has no {kind} {key!r}; its entries are {list(index)}"
            )
