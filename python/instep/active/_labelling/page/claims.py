"""Which tab has which sample in view, so that people who label at once get different ones.

Claims lie in the folder, since each person may run a server of their own. They only share out the
work: if they are lost, a second answer is still refused.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

from instep._support import files, limits

VERSION = 1

_SECONDS_HELD = 30.0  # A tab that is in use renews its claim.


class Claims:
    """For the holder of the sheet's lock."""

    def __init__(self, path: Path, tab: str) -> None:
        self._path, self._tab = path, tab
        self._all: dict[str, dict[str, Any]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = limits.PAGE_REQUEST.loads(limits.PAGE_REQUEST.read(path), path)
            if stored["version"] == VERSION:
                self._all = {
                    tab: {"id": int(each["id"]), "by": str(each["by"]), "at": each["at"]}
                    for tab, each in stored["claims"].items()
                    if abs(time.time() - each["at"]) < _SECONDS_HELD
                }
        self.others = {each["id"]: each["by"] for key, each in self._all.items() if key != tab}
        """The names of those who hold a sample."""

    def choose(self, open_ids: list[int]) -> int | None:
        """`open_ids` starts where the tab would go on."""
        free = [id for id in open_ids if id not in self.others]
        # A tab that is alone goes on without asking, so a newcomer starts at the other end.
        if free and self.others and self._tab not in self._all:
            ahead = max((at for at, id in enumerate(open_ids) if id in self.others), default=0)
            behind = [id for id in open_ids[:ahead] if id not in self.others]
            return (behind or free)[-1]
        return free[0] if free else None

    def hold(self, id: int | None, by: str) -> None:
        """None lets go, and so does a sample that another holds."""
        before = self._all.pop(self._tab, {})
        if id is not None and id not in self.others:
            if before.get("id") == id and time.time() - before["at"] < _SECONDS_HELD / 3:
                return
            self._all[self._tab] = {"id": id, "by": by, "at": time.time()}
        elif not before:
            return
        with files.draft_beside(self._path) as file:  # Not worth a sync.
            file.write(
                limits.PAGE_REQUEST.dumps({"version": VERSION, "claims": self._all}, "claims")
            )
            file.flush()
            Path(file.name).replace(self._path)
