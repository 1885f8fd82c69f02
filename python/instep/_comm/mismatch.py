"""The message for ranks that disagree about something which all of them have been told."""

from collections.abc import Sequence
from typing import Any

from instep._comm.communicator import Communicator


def require_alike(comm: Communicator, name: str, kinds: dict[int, Any], hint: str = "") -> None:
    """Ends the group unless the ranks' `kinds`, which every rank knows, are equal."""
    ranks_by_kind: dict[Any, list[int]] = {}
    for rank, kind in kinds.items():
        ranks_by_kind.setdefault(kind, []).append(rank)
    if len(ranks_by_kind) > 1:
        lines = [f"\n  {rank_list(ranks)}: {kind}" for kind, ranks in ranks_by_kind.items()]
        lines += [f"\n{hint}"] if hint else []
        most = max(ranks_by_kind.values(), key=len)
        comm.mismatch(f"ranks disagree in {name}(){''.join(lines)}", sorted({*kinds} - {*most}))


def rank_list(ranks: Sequence[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
