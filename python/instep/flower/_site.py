"""A site's side: the ClientApp that answers the coordinator's tasks."""

import functools
import glob
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from torch import Tensor, nn

from instep._comm import runtime
from instep._comm.communicator import Communicator
from instep._job import joining
from instep._model.layout import difference
from instep._support import checks
from instep._torch.objects import checksum, overwrite
from instep.federated._client import Client, Train, Trainer
from instep.federated._replica import Replica
from instep.federated._state import State, independent_state, outline_of
from instep.flower._naming import find_strategy, name_function
from instep.flower._store import Store
from instep.flower._wire import content_of, pack, unpack

_log = logging.getLogger("instep.flower")
_Reply = dict[str, Any]


def client(
    make_model: Callable[[], nn.Module], train: Train, evaluate: Train | None = None
) -> ClientApp:
    """The Flower app that runs at each site, and takes the turns that `Sites` gives it.

    A site's id is its node setting `partition-id`. Its `client.state` and local tensors lie in the
    folder of its node setting `instep-folder`, by default `instep/site-ID` in Flower's home.

    Args:
        make_model: Returns a model like the coordinator's. Its values do not matter; frozen ones
            that differ are fetched once, and kept in that folder.
        train: `train(model, client)`, as in a simulation.
        evaluate: `evaluate(model, client)`, which `Round.evaluate` runs here.

    Raises:
        TypeError: An argument is not callable.

    Notes:
        - An exception's type and text go to the coordinator, and its traceback to the site's log.
        - A strategy of your own with a `correction` must be imported here too. The site gets those
          of its attributes that are numbers or strings.
    """
    if isinstance(make_model, nn.Module):
        raise TypeError("make_model must be a function that returns the model, not the model")
    checks.function("make_model", make_model)
    checks.function("train", train)
    if evaluate is not None:
        checks.function("evaluate", evaluate)
    app, site = ClientApp(), _Site(make_model, train, evaluate)
    app.query()(functools.partial(_answer, None))
    app.train()(functools.partial(_answer, site.train))
    app.evaluate()(functools.partial(_answer, site.evaluate))
    return app


def _answer(
    work: Callable[[RecordDict, Any, Store], _Reply] | None, message: Message, context: Context
) -> Message:
    """Every reply says which site this is. One without a result says only that."""
    try:
        if "partition-id" not in context.node_config:
            raise ValueError('start this SuperNode with --node-config "partition-id=N"')
        id = checks.integer("partition-id", context.node_config["partition-id"], 0)
        parts = {"site": pack(id, "partition-id")}
        if work and (task := unpack(message.content, "task"))["client"][0] == id:
            home = Path(os.environ.get("FLWR_HOME") or "~/.flwr", "instep", f"site-{id}")
            folder = Path(str(context.node_config.get("instep-folder", home))).expanduser()
            result = work(message.content, task, Store(folder.absolute()))
            parts["result"] = pack(result, "the strategy's report or a metric's name")
        return Message(content_of(**parts), reply_to=message)
    except Exception as error:
        _log.exception("This site's turn failed")
        reason = runtime.printable(f"{type(error).__name__}: {error}")
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


class _Site:
    def __init__(
        self, make_model: Callable[[], nn.Module], train: Train, evaluate: Train | None
    ) -> None:
        self._make_model, self._train, self._evaluate = make_model, train, evaluate

    def train(self, content: RecordDict, task: Any, store: Store) -> _Reply:
        if isinstance(trainer := self._trainer(content, task, store), dict):
            return trainer
        ticket, update = task["ticket"], list[Tensor]()
        stored = store.read(ticket)
        store.remove_before(task["saved_ticket"])

        def take(tensors: list[Tensor], weight: float) -> None:
            update.extend(each.detach().clone() for each in tensors)

        with trainer.at_work():
            outcome, stored, report = trainer.train(
                Client(*task["client"]), stored, task["instructions"], take
            )
        return {
            "weight": outcome.weight,
            "metrics": outcome.metrics,
            "rejected": outcome.rejected,
            "touched": outcome.touched,
            "ticket": store.write(stored, ticket) if outcome.has_new_state else ticket,
            "update": update,
            "report": report,
        }

    def evaluate(self, content: RecordDict, task: Any, store: Store) -> _Reply:
        if self._evaluate is None:
            raise ValueError("this site cannot evaluate; pass evaluate to instep.flower.client()")
        own, wanted = name_function(self._evaluate), task["function"]
        if wanted and own not in (wanted, None, "<lambda>"):
            raise ValueError(f"this site evaluates with {own}, not with {wanted}")
        if isinstance(trainer := self._trainer(content, task, store), dict):
            return trainer
        with trainer.at_work(self._evaluate):
            stored = store.read(task["ticket"])
            outcome = trainer.evaluate(self._evaluate, Client(*task["client"]), stored)
        return {"weight": outcome.weight, "metrics": outcome.metrics}

    def _trainer(self, content: RecordDict, task: Any, store: Store) -> Trainer | _Reply:
        """With the global model; or a request for the frozen parameters that are missing."""
        run = unpack(content, "model")
        whole = independent_state(model := self._make_model(), summed=False)
        if list((own := outline_of(whole.layout)).items()) != list(run["outline"].items()):
            change = difference(run["outline"], "at the coordinator", own, "here")
            raise ValueError(f"make_model gives another model: {change}")
        for name, values in unpack(content, "frozen").items():
            store.write_frozen(name, values)
        if lacking := _load_frozen(whole, run["frozen"], store):
            return {"lacks": lacking}
        tensors = whole.named()
        for name, values in (run["shared"] | task["local"]).items():
            overwrite(tensors[name].detach(), values)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(run["trains"][name])
        for name, module in model.named_modules():
            module.training = run["modes"].get(name, module.training)
        replica = Replica(model, map(glob.escape, run["local"]), run["checkpointed"])
        replica.adopt(run["frozen"])
        # A new process may first touch its GPU in `train`, and this seed waits for that.
        torch.cuda.manual_seed_all(task["client"][2])
        # Whatever a launcher's variables say, a site is no rank of a job.
        alone = Communicator(joining.join(dist.HashStore(), 0, 1, name="site"))
        return Trainer(alone, replica, self._train, find_strategy(*run["strategy"]))


def _load_frozen(whole: State, checksums: dict[str, int], store: Store) -> list[str]:
    """Returns those that this site does not have."""
    tensors, lacking = whole.named(), []
    for name, wanted in checksums.items():
        if checksum(tensor := tensors[name].detach()) != wanted:
            if (values := store.read_frozen(name, tensor, wanted)) is None:
                lacking.append(name)
            else:
                overwrite(tensor, values)
    return lacking
