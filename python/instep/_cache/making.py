"""Runs `fn` on one source, and turns what it gives into an entry's records."""

import contextlib
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from instep._cache.records import encode
from instep._comm.communicator import Communicator
from instep._job.callbacks import without_collectives
from instep._job.lookup import acting_alone
from instep._model.buffers import copy_buffers_from
from instep._model.comparison import ROUNDING, require_same_values
from instep._model.reach import reach
from instep._torch import fsdp

_INSTEAD = (
    "Return each source's own values, and reduce the prepared dataset afterwards. In place of a "
    "MONAI metric's aggregate(), return what calling the metric gives."
)

brief = reprlib.Repr()
brief.maxstring = brief.maxother = 200


def models_of(fn: Any) -> dict[str, nn.Module]:
    """The outermost modules that it can reach."""

    def is_module(value: Any) -> bool:
        return isinstance(value, nn.Module)

    return {path or "fn": each for path, each in reach(fn, is_module) if is_module(each)}


def refuse_sharded(models: dict[str, nn.Module]) -> None:
    for path, model in models.items():
        if any(fsdp.is_fsdp1(each) or fsdp.is_fsdp2(each) for each in model.modules()):
            raise ValueError(
                f"fn runs on one rank at a time, but FSDP has sharded {path}. Load its full state "
                "into a plain model, or call predict_windows() on all ranks"
            )


def align(comm: Communicator, name: str, models: dict[str, nn.Module]) -> None:
    """Collective. An entry must not depend on the rank that builds it."""
    if comm.size == 1 or comm.differing(name, list(models)):  # fn may load one when first called.
        return
    for path, model in models.items():
        require_same_values(comm, name, model.named_parameters(path), ROUNDING)
        copy_buffers_from(comm, name, list(model.modules()), 0)


@contextlib.contextmanager
def alone(comm: Communicator) -> Iterator[None]:
    """instep's calls act alone. Those of torch cannot, and would mix the sources."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(acting_alone(comm))
        if comm.size > 1:
            stack.enter_context(without_collectives("prepare()'s fn", _INSTEAD, only_torchs=True))
        yield


def records_of(fn: Callable[[Any], Any], source: Any, allow_pickle: bool) -> Iterator[list[Any]]:
    name = f"a sample of the source {brief.repr(source)}"
    try:
        for sample in _samples_in(fn(source)):
            yield encode(sample, name, allow_pickle)
    except Exception as error:
        with contextlib.suppress(AttributeError):  # Before Python 3.11.
            error.add_note(f"while preparing the source {brief.repr(source)}")  # type: ignore[attr-defined]
        raise


def _samples_in(result: Any) -> Iterable[Any]:
    """A scan, a pair or a dict is one sample, though it can be iterated."""
    if result is None:
        raise TypeError("fn must return a sample or yield samples, but it returned None")
    if type(result) is tuple and len(result) > 1 and all(isinstance(x, Tensor) for x in result):
        memories = {each.untyped_storage().data_ptr() for each in result}
        if len(memories) == 1 and len({each.storage_offset() for each in result}) > 1:
            raise TypeError(
                "fn returned a tuple of parts of one tensor, which may be one sample or many. "
                "Yield it as one, or return list() of it"
            )
    if isinstance(result, (list, Iterator)):
        return result
    is_image = any(hasattr(result, each) for each in ("__array__", "affine", "GetSize"))
    is_many = isinstance(result, Iterable) or hasattr(result, "__getitem__")
    is_one = is_image or not is_many or isinstance(result, (str, bytes, bytearray, tuple, Mapping))
    return [result] if is_one else result  # type: ignore[no-any-return]
