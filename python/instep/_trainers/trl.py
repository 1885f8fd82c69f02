"""The metrics that TRL's trainers gather inside `compute_loss`, where no collective can be."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_SUM, _COUNT, _TOKENS = "trl sum ", "trl count ", "trl tokens"


def is_of_trl(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def has_metrics(trainer: Any) -> bool:
    return any(map(is_of_trl, type(trainer).__mro__)) and hasattr(trainer, "_metrics")


@contextlib.contextmanager
def noting(trainer: Any, mode: str, add: Callable[..., None]) -> Iterator[None]:
    """Around one batch. Its gathers stay local, as in one process; what it logs goes to `add`."""
    if not has_metrics(trainer):
        yield
        return
    earlier, tokens = (
        dict(logged := trainer._metrics[mode]),
        getattr(trainer, "_total_train_tokens", 0),
    )
    logged.clear()
    trainer.accelerator.gather = lambda value: value
    try:
        yield
        logged.pop("num_tokens", None)
        add(**{_SUM + name: sum(values) for name, values in logged.items()})
        add(**{_COUNT + name: len(values) for name, values in logged.items()})
        add(**{_TOKENS: getattr(trainer, "_total_train_tokens", 0) - tokens})
    finally:
        del trainer.accelerator.gather
        logged.clear()
        logged.update(earlier)
        trainer._total_train_tokens = tokens


def log(trainer: Any, mode: str, totals: Mapping[str, Any]) -> None:
    """Gives the trainer what all ranks' batches have noted."""
    for name, total in totals.items():
        if name.startswith(_SUM) and (count := int(totals[_COUNT + name.removeprefix(_SUM)])):
            trainer._metrics[mode][name.removeprefix(_SUM)] += [total / count] * count
    if _TOKENS in totals:
        trainer._total_train_tokens += int(totals[_TOKENS])
        trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
