"""Rows by id at two sizes, and top_k against one process's torch.topk."""

import functools

import torch
from torch import Tensor

import instep
from instep._cli.bench.timing import Table, duration, interleaved, require

_FEW, _MANY = 1_000_000, 10_000_000
_K = 10_000
_REPEATS = 9


def measure() -> list[Table]:
    return [_rows_by_id(), _top_k()]


def _own(tensor: Tensor) -> Tensor:
    return tensor.tensor_split(instep.world_size())[instep.rank()]


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _spread(places: Tensor) -> Tensor:
    """Ids in the order of `places`, at uneven distances, over nearly all of int64."""
    step = 2**64 // len(places) - 1
    jitter = torch.randint(step, places.shape, generator=torch.Generator().manual_seed(1))
    return (places - len(places) // 2) * step + jitter


def _verify_rows(count: str, whole: object) -> None:
    if instep.rank() == 0:
        expected = torch.arange(int(count), dtype=torch.float32)
        require(isinstance(whole, Tensor) and torch.equal(whole, expected), "rows out of order")


def _rows_by_id() -> Table:
    places = [_shuffled(count) for count in (_FEW, _MANY)]
    lines = []
    for name, ids_of in (("0 to N-1, shuffled", torch.clone), ("sparse, 64 bits", _spread)):
        calls = {
            str(len(each)): functools.partial(
                instep.gather_rows, _own(each).float(), _own(ids_of(each))
            )
            for each in places
        }
        few, many = interleaved(calls, _REPEATS, verify=_verify_rows).values()
        lines.append([name, duration(few), duration(many), f"{many / few:.1f}x"])
    header = ["ids", f"{_FEW:,} rows", f"{_MANY:,} rows", "ratio"]
    return Table("gather_rows by id, one float32 a row", header, lines)


def _top_k() -> Table:
    scores = _shuffled(_MANY).float()  # All differ, so there is one right answer.
    own_scores, own_ids = _own(scores), _own(torch.arange(_MANY))
    highest = torch.arange(_MANY - 1, _MANY - 1 - _K, -1).float()

    def verify(name: str, result: object) -> None:
        if name == "instep" or instep.rank() == 0:
            require(
                isinstance(result, tuple)
                and torch.equal(result[0], highest)
                and torch.equal(scores[result[1]], highest),
                f"the top scores of {name}",
            )

    calls = {
        "instep": lambda: instep.top_k(own_scores, own_ids, _K),
        "torch": lambda: torch.topk(scores, _K) if instep.rank() == 0 else None,
    }
    ours, theirs = interleaved(calls, _REPEATS, verify=verify).values()
    return Table(
        f"top_k of {_MANY:,} float32 scores",
        ["k", "instep", "torch.topk, one process", "speed-up"],
        [[f"{_K:,}", duration(ours), duration(theirs), f"{theirs / ours:.1f}x"]],
    )
