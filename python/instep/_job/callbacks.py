"""Refuses the collectives of a callback that the ranks run different numbers of times."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator

from instep._comm import runtime
from instep._torch import c10d

_refusal = contextvars.ContextVar[tuple[str, str, bool] | None]("refusal", default=None)


def without_collectives(
    callback: str, alternative: str, *, only_torchs: bool = False
) -> contextlib.AbstractContextManager[None]:
    """In the block, those of instep and of torch.distributed raise before they start."""
    _watch_torch()
    return _refusing((callback, alternative, only_torchs))


def with_collectives() -> contextlib.AbstractContextManager[None]:
    """For instep's own calls from within such a block."""
    return _refusing(None)


@contextlib.contextmanager
def _refusing(refusal: tuple[str, str, bool] | None) -> Iterator[None]:
    token = _refusal.set(refusal)
    try:
        yield
    finally:
        _refusal.reset(token)


def require_allowed(is_insteps: bool = False) -> None:
    if (refusal := _refusal.get()) is None or (is_insteps and refusal[2]):
        return
    frame = inspect.currentframe()
    while frame and runtime.is_plumbing(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            return
        frame = frame.f_back
    line = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    raise ValueError(
        f"{refusal[0]} makes a collective call{line}. The ranks run it different numbers of times, "
        f"so the call would hang or mix unrelated batches. {refusal[1]}"
    )


@functools.cache
def _watch_torch() -> None:
    c10d.before_collectives(require_allowed)
