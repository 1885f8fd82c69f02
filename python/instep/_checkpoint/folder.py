"""A folder of numbered checkpoints, each of which is whole or absent. One rank uses it."""

import contextlib
import dataclasses
import io
import json
import pickle
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from instep._support import files, limits
from instep._support.errors import Error
from instep._torch import objects

FORMAT, VERSION = "instep checkpoint", 1

_INDEX = "state.pt"
_NAME = re.compile(r"checkpoint-([0-9]{8})")
_KEPT = 2  # The one before is there in case the newest gets damaged.
_MOST_HELD = 16


@dataclasses.dataclass
class _Claim:
    newest: int
    """What this job last saved or loaded."""
    lock: files.Lock | None = None


_claims: dict[Path, _Claim] = {}


def _numbers(folder: Path) -> list[int]:
    names = (each.name for each in folder.iterdir()) if folder.exists() else ()
    return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)


def _path(folder: Path, number: int) -> Path:
    return folder / f"checkpoint-{number:08}"


class Writer:
    """From its first save until it ends, a job holds the folder against others."""

    def __init__(self, folder: Path, *, locks: bool = True) -> None:
        files.make_folder(folder)
        self._folder, self._numbers = folder, _numbers(folder)
        newest = max(self._numbers, default=0)
        claim = _claims[folder] = _claims.pop(folder, _Claim(newest))
        if locks and not (claim.lock and claim.lock.path.exists()):
            try:
                claim.lock = files.Lock(folder / ".lock", temporary=True)
            except files.Busy:
                del _claims[folder]
                raise Error(
                    f"{folder} is held by a running job; end that, or give this one another folder"
                ) from None
        if newest > claim.newest and locks:
            raise files.changed_by_another(folder)
        if len(_claims) > _MOST_HELD:
            del _claims[next(iter(_claims))]
        for orphan in folder.glob(".*.part"):
            shutil.rmtree(orphan, ignore_errors=True)
        self._number, self._draft = newest + 1, self._new_draft()
        self._draft.mkdir()
        self._files: dict[str, dict[str, int]] = {}

    def add(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """They are contiguous, on the CPU, and share no memory."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        try:
            save_file(dict(tensors), self._draft / name, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {name} into {self._folder}: {error}") from None
        files.sync(self._draft / name)
        self._files[name] = {key: _checksum(each) for key, each in tensors.items()}

    def add_map(self, name: str, files_by_tensor: Mapping[str, str]) -> None:
        """As transformers looks for it, beside a model that takes several files."""
        self._write(name, json.dumps({"metadata": {}, "weight_map": files_by_tensor}).encode())

    def publish(self, entries: Mapping[str, Any]) -> None:
        index = {"format": FORMAT, "version": VERSION, "entries": entries, "files": self._files}
        torch.save(index, file := io.BytesIO())
        files.add_trailer(file)
        limits.PICKLE.check(file.tell(), f"the new checkpoint in {self._folder}")
        self._write(_INDEX, file.getvalue())
        files.sync(self._draft)
        with files.naming(self._folder):
            self._draft.rename(_path(self._folder, self._number))
        files.sync(self._folder)
        _claims[self._folder].newest = self._number
        for number in self._numbers[: 1 - _KEPT]:
            with contextlib.suppress(OSError):  # Renamed first, so that no half of it is left.
                shutil.rmtree(_path(self._folder, number).rename(self._new_draft()))

    def close(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def _new_draft(self) -> Path:
        return self._folder / f".{files.unique_name()}.part"

    def _write(self, name: str, data: bytes) -> None:
        with files.naming(self._folder):
            (self._draft / name).write_bytes(data)
        files.sync(self._draft / name)


def require_storable(key: str, outline: Any) -> None:
    """So that an unsuitable value shows now, and not after a crash."""
    limits.check_nesting(outline, f"state[{key!r}]")
    try:
        torch.save(outline, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"state[{key!r}] cannot be loaded without running code. It may hold only tensors and "
            "Python's own numbers and strings, in lists, tuples and dicts"
        ) from error


class Reader:
    """Of the newest checkpoint. `entries` is None if there is none."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, _numbers(folder)
        self.entries: dict[str, Any] | None = None
        newest = max(self._numbers, default=0)
        _claims.setdefault(folder, _Claim(newest)).newest = newest
        if not self._numbers:
            return
        self._path = _path(folder, newest)
        with self._reading(_INDEX) as path:
            data = limits.PICKLE.read(path)
            if not files.fits_trailer(io.BytesIO(data)):
                raise ValueError("it does not fit its checksum")
            limits.CHECKPOINT.check_archive(file := io.BytesIO(data[: -files.TRAILER_SIZE]), path)
            index = torch.load(file, map_location="cpu", weights_only=True)
            limits.check_nesting(index, path, limits.STORED_DEPTH)
            if index["format"] != FORMAT:
                raise ValueError("it is of another format")
            version = int(index["version"])
        files.require_version(path, version, VERSION)
        self.entries, self._files = index["entries"], index["files"]

    def tensors(self, name: str) -> dict[str, Tensor]:
        from safetensors.torch import load_file

        with self._reading(Path(name).name) as path:
            found = {key: each.clone() for key, each in load_file(path).items()}  # Off the file.
            if {key: _checksum(each) for key, each in found.items()} != self._files[name]:
                raise ValueError("it does not fit its checksums")
        return found

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            with limits.CHECKPOINT.guard(path := self._path / name):
                yield path
        except (limits.Exceeded, PermissionError):
            raise
        except Exception as error:
            then = "go on from the checkpoint before it" if self._numbers[1:] else "start afresh"
            raise ValueError(
                f"{self._path / name} is damaged or missing; put a copy in its place, or move "
                f"{self._path.name} away to {then}"
            ) from error


def _checksum(tensor: Tensor) -> int:
    return objects.checksum(tensor, files.checksum(f"{tensor.dtype}{list(tensor.shape)}".encode()))
