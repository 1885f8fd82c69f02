"""`instep status`: reads, from outside, the page on which each rank says what it is doing."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep import _core
from instep._cli.table import Table
from instep._job.job_folder import JobFolder
from instep._job.member import changes


def ranks() -> list[dict[str, Any]]:
    """This user's ranks on this host, by job and rank."""
    return sorted(map(_summary, _core.status()), key=lambda each: (each["job"], each["rank"]))


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    # A wait of the user's own thread says the most, and the longest wait after that.
    wait = max(report["waits"], key=lambda w: (w["blocking"], w["seconds"]), default=None)
    call = wait or {**report, "site": b"", "waits_for": []}
    texts = {key: call[key].decode(errors="replace") or None for key in ("call", "group", "site")}
    return {
        "job": f"{report['job']:016x}",
        **{key: report[key] for key in ("rank", "world_size", "pid")},
        "state": _state(report["pid"], wait),
        **texts,
        "seconds": round(call["seconds"], 2),
        "waits_for": call["waits_for"],
        "awaited": round(report["seconds_awaited"], 2),
    }


def _state(pid: int, wait: dict[str, Any] | None) -> str:
    if _core.is_stopped(pid):
        return "stopped"
    return "waiting" if wait and wait["blocking"] else "running"


def show(as_json: bool, folder: Path | None) -> None:
    found = ranks()
    runs = JobFolder.runs_in(folder) if folder else {}
    held = [runs[max(runs)]] if runs else (JobFolder.held_by(each["pid"]) for each in found)
    for path in () if as_json else dict.fromkeys(filter(None, held)):
        print("\n  ".join([f"instep run in {path.parent}", *_history(JobFolder(path))]))
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        print("no instep job of this user runs on this host")
    else:
        for job in dict.fromkeys(each["job"] for each in found):
            members = [each for each in found if each["job"] == job]
            header = ["rank", "pid", "state", "waits for", "seconds", "awaited"]
            header.append("current or last call")
            title = f"job {job}, {members[0]['world_size']} ranks"
            print(Table(title, header, [_row(each) for each in members]))


def _history(folder: JobFolder) -> Iterator[str]:
    membership = _core.Membership(folder, "")
    views = list(itertools.takewhile(bool, map(membership.view, itertools.count())))
    for last, view in itertools.pairwise([None, *views]):
        assert view is not None
        yield from (
            changes(membership, last, view) if last else [f"began on {len(view.members)} ranks"]
        )
    if ending := folder.ending():
        yield f"ended with status {ending[0]}{ending[1] and ': '}{ending[1]}"
    elif view := membership.latest():
        for rank, id in enumerate(view.members):
            yield f"rank {rank} is {id}, which {membership.how_gone(id) or 'is there'}"
    else:
        yield "waiting for its first ranks"


def _row(each: dict[str, Any]) -> list[str]:
    call = f'{each["call"]} of group "{each["group"]}"' if each["call"] else "none yet"
    return [
        str(each["rank"]),
        str(each["pid"]),
        each["state"],
        ", ".join(map(str, each["waits_for"])) or "-",
        f"{each['seconds']:.1f}",
        f"{each['awaited']:.1f}",
        call + (f" at {each['site']}" if each["site"] else ""),
    ]
