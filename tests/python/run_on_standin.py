"""The `instep` command, whose ranks take the stand-in for their GPUs and for NCCL."""

import sys

import standin
from instep.__main__ import main
from instep._job import job
from test_devices import pretend_gpus


class FolderOfView:
    """The default group has one name in all views, and the stand-in's files go by that name."""

    def __str__(self):
        member = job.current().member
        name = member.view.number if member.id in member.view.members else member.id
        folder = member.folder.root / f"standin.{name}"
        folder.mkdir(exist_ok=True)
        return str(folder)


standin.load(FolderOfView())
standin.connect_like_nccl()
pretend_gpus("ab")
sys.exit(main())
