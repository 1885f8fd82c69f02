"""`instep cache`: shows the versions in a cache of prepare(), and removes those not in use."""

import contextlib
import sys
import time
from pathlib import Path

from instep._cache import versions
from instep._cli.table import Table

_NAME_LENGTH = 8
_VERSION_LENGTH = 40
_USE = {True: "no", False: "yes", None: "unknown"}


def manage(cache: Path, remove: list[str] | None) -> int:
    """`remove` has the starts of folders' names; if it is empty, all unused ones go."""
    try:
        folders = sorted(versions.folders_in(cache), key=versions.last_used, reverse=True)
        if not folders:
            raise ValueError(f"{cache} holds no cache of instep.prepare()")
        if remove is None:
            header = ["Folder", "Version", "Entries", "Size", "Last used", "In use"]
            print(Table(str(cache), header, list(map(_row, folders))))
            return 0
        chosen = dict.fromkeys(_named(name, folders) for name in remove) or folders
        are_gone = [_remove(folder, is_named=bool(remove)) for folder in chosen]
    except (OSError, ValueError) as error:
        print(f"instep cache: {error}", file=sys.stderr)
        return 1
    return int(bool(remove) and not all(are_gone))


def _named(name: str, folders: list[Path]) -> Path:
    found = [folder for folder in folders if name and folder.name.startswith(name)]
    if len(found) != 1:
        raise ValueError(f"{len(found)} folders have a name that starts with {name!r}")
    return found[0]


def _row(folder: Path) -> list[str]:
    version = versions.version_of(folder) or "unknown"
    if len(version) > _VERSION_LENGTH:
        version = version[: _VERSION_LENGTH - 3] + "..."
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(versions.last_used(folder)))
    with versions.excluding_jobs(folder) as is_free:
        use = _USE[is_free]
    entries = sum(1 for _ in folder.glob("*.entry"))
    return [folder.name[:_NAME_LENGTH], version, f"{entries:,}", _size_of(folder), used, use]


def _remove(folder: Path, is_named: bool) -> bool:
    name, size = folder.name[:_NAME_LENGTH], _size_of(folder)
    with versions.excluding_jobs(folder) as is_free:
        if goes := is_free or (is_free is None and is_named):
            versions.remove(folder)
            print(f"removed {name}, {size}")
        elif is_free is None:
            print(
                f"kept {name}: there is no telling whether a job is using it; name it to remove it"
            )
        else:
            print(f"kept {name}: a job is using it")
    return goes


def _size_of(folder: Path) -> str:
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # A job's scratch file.
            size += path.lstat().st_size
    unit, name = next(x for x in ((2**30, "GiB"), (2**20, "MiB"), (0, "KiB")) if size >= x[0])
    return f"{size / (unit or 2**10):,.1f} {name}"
