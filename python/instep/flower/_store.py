"""What a site keeps on its own disk."""

import contextlib
import io
import re
from pathlib import Path

import torch
from torch import Tensor

from instep._support import files, limits
from instep._support.rng import derive_seed
from instep._torch.objects import checksum
from instep.federated._files import create_private, make_private_folder
from instep.federated._frozen import bytes_of

TICKET = re.compile(r"([0-9a-f]{32})-(\d{1,18})-[0-9a-f]{32}")
"""A run's line of states, the place in it, and a random part. It tells nothing of the state."""

_VERSION = 1
_HEAD = re.compile(rb"instep site (\d+)\n")


class Store:
    """A turn never changes a file. It adds one, which counts if the coordinator takes its ticket.

    So a turn that is lost, repeated or too late leaves no trace in the site's state.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, ticket: str) -> bytes:
        if not ticket:
            return b""
        _parts_of(ticket)
        if not (path := self._folder / f"{ticket}.state").exists():
            raise ValueError(
                f"this site's state {path} is missing; put its folder back, or name it in the "
                "node setting instep-folder"
            )
        return _read(path)

    def write(self, stored: bytes, parent: str) -> str:
        line, place = _parts_of(parent) if parent else (files.unique_name(), 0)
        ticket = f"{line}-{place + 1}-{files.unique_name()}"
        self._write(self._folder / f"{ticket}.state", stored)
        return ticket

    def remove_before(self, ticket: str) -> None:
        """Later ones stay, since this message may be an old one that was held up."""
        if not ticket:
            return
        line, place = _parts_of(ticket)
        for path in [*self._folder.glob(f"{line}-*.state"), *self._folder.glob(f".{line}-*.part")]:
            if (found := TICKET.search(path.name)) and int(found[2]) < place:
                with contextlib.suppress(OSError):
                    path.unlink()

    def read_frozen(self, name: str, like: Tensor, wanted: int) -> Tensor | None:
        """The coordinator's values with the checksum `wanted`, if they have come before."""
        path = self._frozen_path(name, wanted)
        with contextlib.suppress(FileNotFoundError, ValueError):
            if len(data := _read(path)) == like.nbytes:
                values = torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape)
                if checksum(values) == wanted:
                    return values
        path.unlink(missing_ok=True)
        return None

    def write_frozen(self, name: str, values: Tensor) -> None:
        self._write(self._frozen_path(name, checksum(values)), bytes_of(values).numpy().tobytes())

    def _frozen_path(self, name: str, checksum: int) -> Path:
        return self._folder / f"{derive_seed(name):08x}-{checksum:08x}.frozen"

    def _write(self, path: Path, data: bytes) -> None:
        file = io.BytesIO()
        file.writelines([b"instep site %d\n" % _VERSION, data])
        files.add_trailer(file)
        limits.CLIENT_STATE.check(file.tell(), path)
        make_private_folder(self._folder)
        create_private(path, file.getvalue())


def _read(path: Path) -> bytes:
    data = limits.CLIENT_STATE.read(path)
    if head := _HEAD.match(data):
        files.require_version(path, int(head[1]), _VERSION)
    if not (head and files.fits_trailer(io.BytesIO(data))):
        raise ValueError(f"{path} is damaged; put a copy in its place")
    return data[head.end() : -files.TRAILER_SIZE]


def _parts_of(ticket: str) -> tuple[str, int]:
    if not (found := TICKET.fullmatch(ticket)):
        raise ValueError(f"{ticket[:100]!r} names no state of a site")
    return found[1], int(found[2])
