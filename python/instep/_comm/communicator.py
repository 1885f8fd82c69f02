"""A group's ranks as the workflows see them: shared failure, agreed arguments, moving values."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from instep import _core
from instep._comm.packing import Codec, pickled_within
from instep._support import checks
from instep._support.errors import DeadlockError, MismatchError, PeerLostError, TimeoutError
from instep._support.postponed import Postponed
from instep._torch import c10d

SUM_TAG = _FIRST_TAG = 1 << 32  # torch's tags have 32 bits.
FOLLOWED = "left the group after another's failure"
"""How a rank abandons a group that has failed through no fault of its own."""

_REPORT_BYTES = 2048
_FATAL = (MismatchError, PeerLostError, DeadlockError, TimeoutError)

Prepare = Callable[[], tuple[Sequence[Any], int, str]]
"""Returns the values that this rank sends, the root, and terms that cover the root."""

DeviceCalls = Callable[[Any], object]
"""Takes torch's group."""


class Agreement:
    """Local work whose outcome all ranks share. Leaving the block is the core's `agree`.

    If the block raises on some ranks, they get their own exception and the others a RemoteError.
    Otherwise the ranks' `terms`, which the block may add to, must have the same repr.
    """

    __slots__ = ("_group", "_name", "count", "flag", "terms")

    def __init__(self, group: _core.Group, name: str, terms: dict[str, Any]) -> None:
        self._group = group
        self._name = name
        self.terms = terms
        self.count = 0
        """After the block: the sum of what the ranks set."""
        self.flag = False
        """After the block: whether any rank set it."""

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        terms = ", ".join([f"{key}={value!r}" for key, value in self.terms.items()])
        label, flag = f"{self._name}()", bool(self.flag)
        try:
            self.count, self.flag = _core.agree(self._group, label, error, terms, self.count, flag)
        except _FATAL:
            if not isinstance(error, _FATAL):  # Or the same cause is already on its way up.
                raise


class Communicator:
    """`name` is always the public call's, such as "predict"; ranks must agree on it."""

    def __init__(self, core: _core.Group, torch_group: dist.ProcessGroup | None = None) -> None:
        self.core = core
        self._torch_group = None if torch_group is None else weakref.ref(torch_group)
        self.calls_made = 0
        """Grows with each of instep's public collectives."""
        self._tags = 0

    @property
    def rank(self) -> int:
        return self.core.rank

    @property
    def size(self) -> int:
        return self.core.size

    @property
    def torch_group(self) -> dist.ProcessGroup | None:
        """torch's group of these ranks, if it has one."""
        return self._torch_group() if self._torch_group else None

    def device_group(self, device: torch.device) -> dist.ProcessGroup | None:
        """Local. torch's group of these ranks, if NCCL or its like keeps tensors on `device`.

        Such calls may be unchecked, so the ranks must agree on the answer first.
        """
        group = self.torch_group
        return group if group is not None and c10d.has_device_backend(group, device) else None

    def on_device(self, name: str, device: torch.device, calls: DeviceCalls) -> None:
        """Makes `calls` of `device_group`, and waits until they have finished. An agreement must
        come before, with all their memory, and another after, so that no rank leaves early."""
        stream = torch.accelerator.current_stream(device)

        def finish(group: Any) -> None:
            calls(group)
            stream.record_event().synchronize()

        self.launch(name, stream, finish)

    def launch(self, name: str, stream: torch.Stream, calls: DeviceCalls) -> None:
        """On a watched thread: connecting, or a launch behind a stuck call, would wait for ever
        for a rank that has died."""
        group, is_inference = self.device_group(stream.device), torch.is_inference_mode_enabled()

        def work() -> None:
            with stream, torch.inference_mode(is_inference), torch.no_grad():
                calls(group)

        try:
            self.core.watch(work, f"{name}()")
        except BaseException as error:  # The others are inside the backend by now.
            self.abandon(
                FOLLOWED if isinstance(error, _FATAL) else f"failed in {name}(): {error!r}"
            )
            if group is not None:
                c10d.abort_device_backends(group)
            raise

    def agree(self, name: str, **terms: Any) -> Agreement:
        self.calls_made += 1
        return Agreement(self.core, name, terms)

    def differing(self, name: str, value: Any) -> list[int]:
        """The ranks whose `value` has another repr than rank 0's. Only a hash travels."""
        return _core.differing(self.core, f"{name}()", ascii(value))

    def check_root(self, root: Any) -> int:
        return checks.rank("root", root, self.size)

    def mismatch(self, message: str, ranks: Sequence[int]) -> NoReturn:
        """Ends the group with a MismatchError, for a disagreement that the caller has found."""
        if self.size > 1:
            self.core.fail_with_mismatch(message, list(ranks))
        raise MismatchError(message, ranks=ranks)

    def abandon(self, how: str) -> None:
        """Ends the group; the others get a PeerLostError that says "rank N" and then `how`."""
        if self.size > 1:
            self.core.abort(how)

    def broadcast(self, name: str, value: Any, root: int = 0) -> Any:
        return self.move(name, "broadcast", root, [value] if self.rank == root else [])[0]

    def gather(self, name: str, value: Any, root: int = 0) -> list[Any] | None:
        return self.move(name, "gather", root, [value]) or None

    def all_gather(self, name: str, value: Any) -> list[Any]:
        return self.exchange(name, "all_gather", lambda: ([value], 0, ""))

    def report(self, name: str, make: Callable[[], Any]) -> list[Any]:
        """All ranks' `make()`, whose failure is shared. Small values take only one collective."""
        value, failure, own = None, Postponed(), b""
        try:
            own = pickled_within(_REPORT_BYTES, value := make())
        except Exception as error:
            failure.error = error
        whole = memoryview(bytearray(_REPORT_BYTES * self.size))
        self.core.all_gather(own.ljust(_REPORT_BYTES, b"\0"), whole, f"{name}()")
        if all(whole[::_REPORT_BYTES]):
            return [pickle.loads(whole[at:]) for at in range(0, len(whole), _REPORT_BYTES)]

        def prepare() -> tuple[Sequence[Any], int, str]:
            failure.raise_if_any()
            return [value], 0, ""

        return self.exchange(name, "all_gather", prepare)

    def all_to_all(self, name: str, values: Sequence[Any]) -> list[Any]:
        return self.exchange(name, "all_to_all", lambda: (values, 0, ""))

    def move(self, name: str, operation: str, root: Any, values: Sequence[Any]) -> list[Any]:
        """Sends this rank's `values`, and returns those that `operation` brings it."""

        def prepare() -> tuple[Sequence[Any], int, str]:
            checked = self.check_root(root)
            return values, checked, f"root={checked}"

        return self.exchange(name, operation, prepare)

    def exchange(self, name: str, operation: str, prepare: Prepare) -> list[Any]:
        """Like `move`. A failure in `prepare` is shared, at no extra cost."""
        self.calls_made += 1
        codec = Codec(keeps_own=operation == "broadcast")
        _core.move_values(self.core, f"{name}()", operation, prepare, codec)
        return codec.values

    def new_tag(self) -> int:
        """A tag for messages that no other has. All ranks draw theirs in the same order."""
        self._tags += 1
        return _FIRST_TAG + self._tags
