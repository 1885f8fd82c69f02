"""`instep run`: the launcher's start, and the life of each rank that it forks."""

import importlib
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from instep._job import callbacks, job
from instep._job.job_folder import REPLACE, JobFolder
from instep._job.launcher import Forked, Launcher, Rank
from instep._job.member import LOSSES, Member
from instep._job.spawned import die_with_parent
from instep._torch import adapter

# Of a launcher that has started this one. They describe the hosts, and not the ranks.
_OUTER = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_USE_AGENT_STORE")


class Launch:
    """Making one checks the script and the folder."""

    def __init__(self, place: Path | None, command: Sequence[str]) -> None:
        if not Path(command[0]).is_file():
            raise ValueError(f"there is no script {command[0]}")
        self._command, self._is_temporary = command, place is None
        self._home = (place or Path(tempfile.mkdtemp(prefix="instep-"))).absolute()
        self._folder = JobFolder.of_job(self._home, [Path(command[0]).name, *command[1:]])

    def run(self, ranks: int, start: int, patience: float | None) -> int:
        """Returns the exit status, in the launcher and in each rank."""
        if self._folder.ending():
            print(
                f"instep run: this job has finished; to repeat it, remove {self._home}",
                file=sys.stderr,
            )
            return 0
        adapter.load()
        importlib.import_module("torch._dynamo")  # Each optimiser does, which takes a second.
        try:
            status = Launcher(self._folder, ranks, patience).supervise()
        except Forked as forked:
            rank = forked.rank
        else:
            if self._is_temporary:
                shutil.rmtree(self._home)
            return status
        member = Member(self._folder, rank.id, rank.card, rank.slot, patience)
        return _live(member, rank, start, self._command)


def _live(member: Member, rank: Rank, start: int, command: Sequence[str]) -> int:
    die_with_parent()
    if os.getppid() != rank.launcher:
        return 1
    for name in _OUTER:
        os.environ.pop(name, None)
    os.environ["LOCAL_RANK"] = str(rank.slot)
    # torch's flight recorder files calls under one rank for good, and complains when that changes.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    if "OMP_NUM_THREADS" not in os.environ:  # As under torchrun, but on any number of ranks.
        torch.set_num_threads(1)
    sys.argv, sys.path[0] = list(command), str(Path(command[0]).resolve().parent)
    job.current().member = member
    callbacks.watch_torch()
    register_module_module_registration_hook(_refuse_ddp)
    member.enter(start)
    try:
        runpy.run_path(command[0], run_name="__main__")
    except BaseException as error:
        if isinstance(error, LOSSES) and member.can_restart:
            survivors = [id for at, id in enumerate(member.view.members) if at not in error.ranks]
            if survivors[:1] == [member.id]:
                cause = str(error).splitlines()[0]
                print(f"instep: {cause}; the script begins again", file=sys.stderr)
            return REPLACE
        code = error.code if isinstance(error, SystemExit) else 1
        _end(member, code if isinstance(code, int) else int(code is not None), type(error).__name__)
        raise
    _end(member, 0, "")
    return 0


def _end(member: Member, status: int, cause: str) -> None:
    """Before this rank leaves its group, or the others would go on without it."""
    if member.is_admitted:
        rank = member.view.members.index(member.id)
        member.folder.end(
            status, f"the job ends, since rank {rank} raised {cause}" if status else ""
        )


def _refuse_ddp(parent: nn.Module, *_: object) -> None:
    member = job.current().member
    if isinstance(parent, DistributedDataParallel) and member and not member.is_held:
        raise ValueError(
            "under `instep run`, DDP's result would depend on which ranks are left. Leave the "
            "wrapper out, and train with instep.Steps"
        )
