"""The folder in which the launchers and ranks of `instep run` meet. Each key is a file."""

import contextlib
import itertools
import json
import mmap
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from instep import _core
from instep._support import files, limits

VERSION = 1
REPLACE = 75
"""The exit status by which a rank asks its launcher for a new process: EX_TEMPFAIL."""

_PREFIX = "instep-run."


class JobFolder:
    """Only its user can read it, so what lies there is that user's word, and may be unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Through a descriptor, so that whoever can rename the folder cannot swap in another.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.root = Path(f"/proc/self/fd/{self._descriptor}")
        found = os.fstat(self._descriptor)
        if found.st_uid != os.geteuid() or stat.S_IMODE(found.st_mode) & 0o077:
            raise ValueError(f"other users can use {path}, and so could join the job; remove it")

    @staticmethod
    def of_job(folder: Path, command: Sequence[str]) -> "JobFolder":
        """The run that is under way there, or has finished this command; or else a new one."""
        files.make_folder(folder)
        own = {"version": VERSION, "protocol": _core.PROTOCOL_VERSION, "command": list(command)}
        for number in itertools.count(max(JobFolder.runs_in(folder), default=0)):
            (path := folder / f"{_PREFIX}{number}").mkdir(0o700, exist_ok=True)
            run = JobFolder(path)
            run.create("job", json.dumps(own).encode())
            theirs, ending = limits.JOB.loads(run.get("job") or b"", path / "job"), run.ending()
            files.require_version(path, theirs["version"], VERSION)
            if ending is None and theirs != own:
                raise ValueError(
                    f"{folder} holds an unfinished job of another command or instep: "
                    f"{' '.join(theirs['command'])}. Remove the folder if that job is over"
                )
            if ending is None or (ending[0] == 0 and theirs == own):
                break
            os.close(run._descriptor)
        return run

    @staticmethod
    def runs_in(folder: Path) -> dict[int, Path]:
        found = ((each.name.removeprefix(_PREFIX), each) for each in folder.glob(f"{_PREFIX}*"))
        return {int(number): path for number, path in found if number.isdecimal()}

    @staticmethod
    def held_by(pid: int) -> Path | None:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                if (path := link.readlink()).name.startswith(_PREFIX):
                    return path
        return None

    def get(self, key: str) -> bytes | None:
        os.close(os.open(self.root, os.O_RDONLY))  # Or NFS would remember that a key was absent.
        try:
            return limits.JOB.read(self.root / key)
        except FileNotFoundError:
            return None

    def check(self, keys: Sequence[str]) -> bool:
        return all(self.get(key) is not None for key in keys)

    def create(self, key: str, value: bytes) -> bool:
        """Whether the key was absent."""
        draft = self._draft(key, value)
        try:
            os.link(draft, self.root / key)
        except FileExistsError:
            return False
        finally:
            draft.unlink()
        return True

    def set(self, key: str, value: bytes) -> None:
        self._draft(key, value).replace(self.root / key)

    def end(self, status: int, why: str) -> bool:
        """Whether this was the first word of it."""
        return self.create("ended", f"{status} {why}".encode(errors="replace"))

    def ending(self) -> tuple[int, str] | None:
        if (found := self.get("ended")) is None:
            return None
        status, _, why = found.decode(errors="replace").partition(" ")
        return int(status), why

    def _draft(self, key: str, value: bytes) -> Path:
        limits.JOB.check(len(value), self.path / key)
        with files.naming(self.path / key):
            (draft := self.root / f".{files.unique_name()}.part").write_bytes(value)
        return draft


class Card:
    """What a launcher can still read of a rank that has died."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)

    @property
    def is_member(self) -> bool:
        return bool(self._memory[0])

    def note_membership(self) -> None:
        self._memory[0] = 1

    @property
    def work(self) -> str:
        """The micro-batch that it is loading or running, if any."""
        return self._memory[1:].partition(b"\0")[0].decode()

    @work.setter
    def work(self, text: str) -> None:
        data = text.encode()[: mmap.PAGESIZE - 2] + b"\0"
        self._memory[1 : 1 + len(data)] = data
