"""Checks a site's reply, which may hold anything."""

from typing import Any

from torch import Tensor

from instep import _core
from instep._model.layout import type_of
from instep.federated._client import Outcome, Turn
from instep.federated._remote import MOST_WEIGHT, Answer, Task
from instep.federated._replica import Replica
from instep.federated._strategies import Strategy
from instep.flower._store import TICKET


def failed(task: Task, reason: str) -> Answer:
    return Answer(task.client.id, Turn(Outcome(0, 0, {}, [], failure=reason), task.ticket), [])


def frozen_names(names: Any, replica: Replica) -> list[str]:
    known = replica.frozen.originals
    if not (type(names) is list and all(type(each) is str and each in known for each in names)):
        raise ValueError("it names other frozen parameters than the model's")
    return names


def evaluated(task: Task, result: Any) -> Answer:
    match result:
        case {"weight": int(weight) | float(weight), "metrics": dict(metrics)}:
            if not 0 <= weight <= MOST_WEIGHT:
                raise ValueError(f"its weight is not between 0 and {MOST_WEIGHT:g}")
            for name, value in metrics.items():
                if not (isinstance(name, (str, int, float, tuple)) and type(value) is float):
                    raise ValueError("its metrics are not numbers by name")
            return Answer(task.client.id, Turn(Outcome(0, weight, metrics, []), task.ticket), [])
    raise ValueError("it has no weight or no metrics")


def trained(task: Task, result: Any, replica: Replica, strategy: Strategy) -> Answer:
    id, (outcome, *_), _ = evaluated(task, result)
    ticket, update, report = (result.get(key) for key in ("ticket", "update", "report"))
    if type(ticket) is not str or not (ticket.encode() == task.ticket or TICKET.fullmatch(ticket)):
        raise ValueError("it names no state")
    if is_usable := outcome.weight > 0:
        _require_layout(update, replica)
        if not strategy._accepts(report, replica.model):
            raise ValueError(f"its report does not fit {strategy}")
    has_diverged = is_usable and _core.find_diverged(update, replica.current) is not None
    if has_diverged or result.get("rejected") is True:
        return Answer(id, Turn(outcome._replace(weight=0, rejected=True), task.ticket), [])
    touched = frozen_names(result.get("touched"), replica) if is_usable else []
    outcome = outcome._replace(touched=touched, has_new_state=ticket.encode() != task.ticket)
    if not is_usable:
        return Answer(id, Turn(outcome, ticket.encode()), [])
    return Answer(id, Turn(outcome, ticket.encode(), report), update)


def _require_layout(update: Any, replica: Replica) -> None:
    layout = replica.shared.layout
    if type(update) is not list or len(update) != len(layout):
        raise ValueError(f"it does not have the model's {len(layout)} shared tensors")
    for (name, _, dtype, shape), tensor in zip(layout, update, strict=True):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"its {name!r} is no tensor")
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            theirs = type_of(tensor.dtype, tuple(tensor.shape))
            raise ValueError(f"its {name!r} is {theirs}, not {type_of(dtype, shape)}")
