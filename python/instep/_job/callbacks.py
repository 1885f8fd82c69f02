"""Refuses collectives in a callback that the ranks run unequally, and where ranks change."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator

from instep._comm import runtime
from instep._job import job
from instep._torch import c10d

_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed.optim")

_refusal = contextvars.ContextVar[tuple[str, str, bool] | None]("refusal", default=None)


@contextlib.contextmanager
def without_collectives(
    callback: str, alternative: str, *, only_torchs: bool = False
) -> Iterator[None]:
    """In the block, those of instep and of torch.distributed raise before they start."""
    watch_torch()
    token = _refusal.set((callback, alternative, only_torchs))
    try:
        yield
    finally:
        _refusal.reset(token)


def require_allowed(is_insteps: bool = False) -> None:
    refusal, own = _refusal.get(), job.current()
    refusal = None if refusal and is_insteps and refusal[2] else refusal
    member = None if own.member is None or own.member.is_in_call or own.replacement else own.member
    if refusal is None and member is None:
        return
    frame, call, modules = inspect.currentframe(), "", []
    while frame and runtime.is_plumbing(frame.f_code.co_filename):
        modules.append(frame.f_globals.get("__name__", ""))
        if frame.f_code.co_name != "wrapper":
            call = (
                frame.f_code.co_name
                if frame.f_code.co_name != "__init__"
                else type(frame.f_locals["self"]).__name__
            )
        frame = frame.f_back
    line = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    if refusal and not any(each.startswith(_SHARDING[0]) for each in modules):
        raise ValueError(
            f"{refusal[0]} makes a collective call{line}. The ranks run it different numbers of "
            f"times, so the call would hang or mix unrelated batches. {refusal[1]}"
        )
    if member and (member.is_held or any(each.startswith(_SHARDING) for each in modules)):
        member.hold()
    elif member:
        raise ValueError(
            f"under `instep run`, the result of {call}(){line} would depend on which ranks are "
            "left. Train and evaluate with instep.Steps, sum metrics with step.add, and use "
            "instep.predict and instep.once; or start the job with torchrun"
        )


@functools.cache
def watch_torch() -> None:
    c10d.before_collectives(require_allowed)
