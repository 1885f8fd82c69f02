"""The files from which `rounds` and `asynchronous` resume."""

import contextlib
import errno
import io
import os
import pickle
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from instep._model.layout import difference
from instep._support import files, limits
from instep._support.errors import Error
from instep._torch.objects import checksum, overwrite
from instep.federated._files import STATE, ClientFiles, Key, damaged
from instep.federated._replica import Replica
from instep.federated._state import outline_of
from instep.federated._strategies import settings_of

_FORMAT = "instep.federated"
_VERSION = 3
_UNITS = {"rounds": "rounds", "asynchronous": "updates"}
_NO_COMMENT = bytes(2)  # A zip file ends with its comment's length, and then the comment.
_DOS_FOLDER = 0x10

_locks: weakref.WeakValueDictionary[Path, files.Lock] = weakref.WeakValueDictionary()


class Checkpoint:
    """Rank 0's. Call `restore` first. What is written to `clients` counts from the next `save`."""

    def __init__(self, folder: Path, call: str, replica: Replica) -> None:
        files.make_folder(folder)
        self._path, self.clients = folder / f"{call}.pt", ClientFiles(folder / f"{call}.clients")
        self._call, self._unit, self._replica = call, _UNITS[call], replica
        self._known_end: bytes | None = None
        """Of the file as this run last read or wrote it; the checksum is there."""
        self._lock = _lock(folder.resolve() / f"{call}.lock", self._path)
        files.remove_drafts(self._path)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def restore(
        self, settings: dict[str, Any], strategy: object, goal: int, former: object = None
    ) -> dict[str, Any] | None:
        """Sets the model, and returns what was saved. A resumed run must share the `settings`.

        It goes on from the strategy `former` too, which an earlier release took by default.
        """
        self._settings = settings | {"strategy": type(strategy).__name__}
        self._tuning = settings_of(strategy)
        if not os.path.lexists(self._path):  # A link that leads nowhere is no fresh start.
            self.clients.open(None, {})
            return None
        saved = self._read()
        theirs = saved["settings"].get("strategy"), saved["tuning"]
        if former and not saved["files"] and theirs == (type(former).__name__, settings_of(former)):
            saved |= {"tuning": {}}
            saved["settings"]["strategy"] = self._settings["strategy"]
        self._require_same_run(saved, goal)
        self._require_same_model(saved)
        self.clients.open(saved["files"], saved["clients"])
        tensors = self._replica.whole.named()
        for name, values in saved["model"].items():
            overwrite(tensors[name].detach(), values)
        self._replica.remainders = saved["remainders"]
        return saved

    def _require_same_run(self, saved: dict[str, Any], goal: int) -> None:
        pairs = [(name, saved["settings"].get(name), own) for name, own in self._settings.items()]
        pairs += [(name, each, self._tuning.get(name)) for name, each in saved["tuning"].items()]
        for name, theirs, value in pairs:
            if theirs != value:
                raise ValueError(
                    f"{self._path} is of a run with {name}={theirs}, but this one has "
                    f"{name}={value}; use another folder to start afresh"
                )
        if (done := saved[self._unit]) > goal:
            unit = self._unit
            raise ValueError(f"{self._path} is already {done} {unit} on, but {unit} is {goal}")

    def _require_same_model(self, saved: dict[str, Any]) -> None:
        whole = self._replica.whole
        if saved["layout"] != whole.layout:
            change = difference(
                outline_of(saved["layout"]), "there", outline_of(whole.layout), "here"
            )
            raise ValueError(f"{self._path} is of another model: {change}")
        for name, tensor in whole.named().items():
            if name not in saved["model"] and checksum(tensor) != saved["frozen"][name]:
                raise ValueError(
                    f"{self._path} is of a model whose frozen {name!r} had other values; it does "
                    "not hold the frozen base, so load or seed that as in the first run"
                )

    def read(self, key: Key) -> bytes:
        """A client's file of torch.save, or nothing."""
        data = self.clients.read(key)
        if data and not (key[0] == STATE and self._settings.get("sites")):  # That is a ticket.
            with _reading(path := self.clients.path_of(key), limits.CLIENT_STATE):
                limits.CLIENT_STATE.check_archive(io.BytesIO(data), path)
        return data

    def _read(self) -> dict[str, Any]:
        with self._path.open("rb") as file, _reading(self._path, limits.CHECKPOINT):
            limits.CHECKPOINT.check_archive(file, self._path)
            self._known_end = _end_of(file)
            if self._known_end.endswith(_NO_COMMENT):
                _check_members(file)
            elif not files.fits_trailer(file):
                raise ValueError("it does not fit its checksum")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
            limits.check_nesting(saved, self._path, limits.STORED_DEPTH)
        if isinstance(saved, dict) and saved.get("format") == _FORMAT:
            if isinstance(version := saved.get("version"), int):
                files.require_version(self._path, version, _VERSION)
            if version == 1:  # It shared every tensor, and its strategy's state is laid out so.
                saved |= {"tuning": {}, "frozen": {}, "clients": {}}
            if version in (1, 2):
                saved |= {"version": _VERSION, "files": None, "remainders": {}}
            if _is_complete(saved, self._unit):
                return saved
        raise ValueError(f"{self._path} is no checkpoint of instep.federated.{self._call}")

    def save(self, done: int, strategy_state: dict[str, Any]) -> None:
        """A crash at any point leaves the previous checkpoint or the new one."""
        saved = {
            "format": _FORMAT,
            "version": _VERSION,
            self._unit: done,
            "settings": self._settings,
            "tuning": self._tuning,
            "layout": [tuple(slot) for slot in self._replica.whole.layout],
            "model": self._tensors(),
            "frozen": self._replica.frozen.checksums(),
            "strategy": strategy_state,
            "remainders": self._replica.remainders,
            "clients": self.clients.listed,
            "files": self.clients.summary(),
        }
        limits.check_nesting(strategy_state, f"strategy.state for {self._path}")
        with files.draft_beside(self._path) as file:
            _write(saved, file)
            limits.CHECKPOINT.check_archive(file, f"the new {self._path}")
            _prove_loadable(file)
            if not files.publish(file, self._path, keep=self._is_anothers):
                raise files.changed_by_another(self._path)
            self._known_end = _end_of(file)
        self.clients.commit()

    def _tensors(self) -> dict[str, Tensor]:
        """The frozen ones too, as long as they at most double the size."""
        named, frozen = self._replica.whole.named(), self._replica.frozen.originals
        sizes = {name: tensor.nbytes for name, tensor in named.items()}
        if 2 * sum(sizes[name] for name in frozen) > sum(sizes.values()):
            named = {name: tensor for name, tensor in named.items() if name not in frozen}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in named.items()}

    def _is_anothers(self, path: Path) -> bool:
        with path.open("rb") as file:
            return _end_of(file) != self._known_end


@contextlib.contextmanager
def _reading(path: Path, limit: limits.Limit) -> Iterator[None]:
    try:
        with limit.guard(path):
            yield
    except limits.Exceeded:
        raise
    except Exception as error:
        raise damaged(path) from error


def _prove_loadable(file: BinaryIO) -> None:
    """So that a strategy's unsuitable state shows now, and not after a crash."""
    try:
        torch.load(file, map_location="meta", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise TypeError(
            "strategy.state may hold only tensors, numbers and strings, in lists and dicts"
        ) from error


def _lock(path: Path, checkpoint: Path) -> files.Lock | None:
    if earlier := _locks.get(path):  # This process left a run early, and still has its iterator.
        earlier.close()
    try:
        lock = _locks[path] = files.Lock(path, temporary=True)
    except files.Busy:
        raise Error(
            f"{checkpoint} is held by a running job; end that, or give this one another folder"
        ) from None
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):  # It can still be read.
            return None
        raise
    return lock


def _write(saved: dict[str, Any], file: BinaryIO) -> None:
    """The checksum goes into the zip file's comment, so that torch.load reads it as ever."""
    try:
        torch.save(saved, file)
    except RuntimeError as error:  # torch hides a failed write behind its failure to close.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    file.seek(-len(_NO_COMMENT), os.SEEK_END)
    file.write(files.TRAILER_SIZE.to_bytes(len(_NO_COMMENT), "little"))
    files.add_trailer(file)


def _end_of(file: BinaryIO) -> bytes:
    file.seek(max(0, file.seek(0, os.SEEK_END) - files.TRAILER_SIZE))
    return file.read()


def _check_members(file: BinaryIO) -> None:
    """For format version 1, or a file saved again by torch: torch.load ignores its CRCs."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # torch leaves a tensor unfilled if its member has the attribute of a folder.
        if any(member.external_attr & _DOS_FOLDER for member in members):
            raise ValueError("a member is marked as a folder")
        # They are all 0 after torch.serialization.set_crc32_options(False).
        if any(member.CRC for member in members) and (name := archive.testzip()):
            raise ValueError(f"{name} does not fit its checksum")


def _is_complete(saved: dict[str, Any], unit: str) -> bool:
    try:
        shapes = {name: shape for name, _, _, shape in saved["layout"]}
        fits = all(tensor.shape == shapes[name] for name, tensor in saved["model"].items())
        covers = shapes.keys() == saved["model"].keys() | saved["frozen"].keys()
        dicts = all(isinstance(saved[key], dict) for key in ("settings", "tuning", "strategy"))
        stays_inside = all(Path(name).name == name for name, _ in saved["clients"].values())
        fits &= all(each.shape == shapes[name] for name, each in saved["remainders"].items())
        totals = saved["files"] or {"saves": 0, "count": 0, "digest": 0}
        dicts &= all(type(totals[key]) is int for key in ("saves", "count", "digest"))
        is_sound = fits and covers and dicts and stays_inside
        return is_sound and saved["version"] == _VERSION and bool(saved[unit] >= 0)
    except (KeyError, TypeError, ValueError, AttributeError):
        return False
