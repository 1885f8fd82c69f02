"""The file from which `rounds` resumes."""

import errno
import os
import pickle
import weakref
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from instep._support import files
from instep._support.errors import Error
from instep.federated._state import State, difference
from instep.federated._strategies import Strategy

_FORMAT = "instep.federated"
_VERSION = 1
_NO_COMMENT = bytes(2)  # A zip file ends with its comment's length, and then the comment.
_DOS_FOLDER = 0x10

_locks: weakref.WeakValueDictionary[Path, files.Lock] = weakref.WeakValueDictionary()


class Checkpoint:
    """Rank 0's. `settings` are those that a resumed run must share."""

    def __init__(
        self, folder: Path, state: State, strategy: Strategy, settings: dict[str, Any]
    ) -> None:
        files.make_folder(folder)
        self._path = folder / "rounds.pt"
        self._state, self._strategy, self._settings = state, strategy, settings
        self._has_proved_loadable = False
        self._known_end: bytes | None = None
        """Of the file as this run last read or wrote it; the checksum is there."""
        self._lock = _lock(folder.resolve() / "rounds.lock", self._path)
        files.remove_drafts(self._path)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def restore(self, rounds: int) -> int:
        """Sets the model and the strategy's state, and returns the number of finished rounds."""
        if not os.path.lexists(self._path):  # A link that leads nowhere is no fresh start.
            return 0
        saved = self._read()
        for name, value in self._settings.items():
            if (theirs := saved["settings"].get(name)) != value:
                raise ValueError(
                    f"{self._path} is of a run with {name}={theirs}, but this one has "
                    f"{name}={value}; use another folder to start afresh"
                )
        layout = saved["layout"]
        if layout != self._state.layout:
            change = difference(layout, "there", self._state.layout, "here")
            raise ValueError(f"{self._path} is of another model: {change}")
        if saved["rounds"] > rounds:
            raise ValueError(
                f"{self._path} is already {saved['rounds']} rounds on, but rounds is {rounds}"
            )
        self._state.assign(list(saved["model"].values()))
        self._strategy.state.clear()
        self._strategy.state.update(saved["strategy"])
        return int(saved["rounds"])

    def _read(self) -> dict[str, Any]:
        with self._path.open("rb") as file:
            try:
                self._known_end = _end_of(file)
                if self._known_end.endswith(_NO_COMMENT):
                    _check_members(file)
                elif not files.fits_trailer(file):
                    raise ValueError("it does not fit its checksum")
                file.seek(0)
                saved = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
            except MemoryError:
                raise
            except Exception as error:
                raise ValueError(
                    f"{self._path} is damaged, or is no checkpoint; put a copy in its place, or "
                    "move it away to start afresh"
                ) from error
        if isinstance(saved, dict) and saved.get("format") == _FORMAT:
            if isinstance(version := saved.get("version"), int):
                files.require_version(self._path, version, _VERSION)
            if _is_complete(saved):
                return saved
        raise ValueError(f"{self._path} is no checkpoint of instep.federated.rounds")

    def save(self, rounds: int) -> None:
        """A crash at any point leaves the previous checkpoint or the new one."""
        layout, tensors = self._state.layout, self._state.readable()
        saved = {
            "format": _FORMAT,
            "version": _VERSION,
            "rounds": rounds,
            "settings": self._settings,
            "layout": [tuple(slot) for slot in layout],
            "model": {slot.name: each.detach() for slot, each in zip(layout, tensors, strict=True)},
            "strategy": self._strategy.state,
        }
        with files.draft_beside(self._path) as file:
            _write(saved, file)
            self._prove_loadable(file)
            if not files.publish(file, self._path, keep=self._is_anothers):
                raise files.changed_by_another(self._path)
            self._known_end = _end_of(file)

    def _is_anothers(self, path: Path) -> bool:
        with path.open("rb") as file:
            return _end_of(file) != self._known_end

    def _prove_loadable(self, file: BinaryIO) -> None:
        """So that a strategy's unsuitable state shows after one round, not after a crash."""
        if self._has_proved_loadable:
            return
        file.seek(0)
        try:
            torch.load(file, map_location="meta", weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            raise TypeError(
                "strategy.state may hold only tensors, numbers and strings, in lists and dicts"
            ) from error
        self._has_proved_loadable = True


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
    """For a file of release 0.1, or one saved again by torch: torch.load ignores its CRCs."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # torch leaves a tensor unfilled if its member has the attribute of a folder.
        if any(member.external_attr & _DOS_FOLDER for member in members):
            raise ValueError("a member is marked as a folder")
        # They are all 0 after torch.serialization.set_crc32_options(False).
        if any(member.CRC for member in members) and (name := archive.testzip()):
            raise ValueError(f"{name} does not fit its checksum")


def _is_complete(saved: dict[str, Any]) -> bool:
    try:
        shapes = [tuple(tensor.shape) for tensor in saved["model"].values()]
        fits = shapes == [shape for _, _, _, shape in saved["layout"]]
        dicts = isinstance(saved["settings"], dict) and isinstance(saved["strategy"], dict)
        return fits and dicts and saved["version"] == _VERSION and bool(saved["rounds"] >= 0)
    except (KeyError, TypeError, ValueError, AttributeError):
        return False
