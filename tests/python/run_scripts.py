"""Scripts for `instep run`: run_scripts.py NAME FOLDER [FAULT...].

A fault such as "forward:7:0:SIGKILL" hits, once in the job, the rank 0 that reaches that place with
a count of at least 7. Each script writes its result with `once`.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import instep
from instep._job import job
from instep._job.member import Member
from instep._torch.objects import checksum

NAME, FOLDER, *FAULTS = sys.argv[1:]
FOLDER = Path(FOLDER)


def reach(place, count=0):
    for fault in FAULTS:
        where, least, rank, name = fault.split(":")
        if where == place and count >= int(least) and int(rank) == instep.rank():
            try:
                (FOLDER / fault).touch(exist_ok=False)
            except FileExistsError:
                continue
            time.sleep(999) if name == "sleep" else os.kill(os.getpid(), signal.Signals[name])


def await_newcomers():
    """Keeps the job from ending before they have come."""
    own = job.current().member
    for _ in range(300 if FAULTS and instep.world_size() < int(os.environ.get("RANKS", 0)) else 0):
        time.sleep(0.1)
        if any(own.membership.candidates(own.view, loop) for loop in range(1, 20)):
            break


def report(*values):
    instep.once(lambda: (FOLDER / "result").write_text(repr(values)))


def digest(model):
    own = model.state_dict().values()
    return [checksum(x.full_tensor() if hasattr(x, "full_tensor") else x) for x in own]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))


def train(model, data, epochs, forgets=False, checkpoint=None, one_loss=False):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 8, 0.5)
    steps = instep.Steps(data, global_batch_size=12, micro_batch_size=3, shuffle=True)
    checks = instep.Steps(data, global_batch_size=99, micro_batch_size=9)
    state = {"model": model, "optimizer": optimizer, "seen": []}
    state |= {} if forgets else {"schedule": schedule}

    def encoder(batch):
        reach("forward", len(state["seen"]))
        return model(batch)

    def loss(batch):
        return (encoder(batch) - batch).square().mean()

    for epoch in steps.epochs(epochs, state, checkpoint):
        state["seen"].append(instep.once(lambda: (epoch, torch.rand(()).item())))  # noqa: B023
        for step in steps:
            found = (
                instep.global_step(encoder, step, torch.std)
                if one_loss
                else step.backward(model, loss)
            )
            state["seen"].append(found)
            reach("between", len(state["seen"]))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            await_newcomers()
        with torch.no_grad():
            state["seen"] += [step.backward(model, loss) for step in checks]
    return state["seen"]


def samples(source):
    reach("prepare", source)
    yield from torch.randn(12, 4)


def whole_job():
    torch.manual_seed(instep.once(lambda: 1 + len(list(FOLDER.glob("SIG*")))))
    data = instep.prepare(range(3), samples, cache=FOLDER / "cache", watch_fn=False, progress=False)
    model = network()
    seen = train(model, data, 4), train(model, data, 4, one_loss=True)

    def scores(batch):
        reach("predict")
        return model(batch)

    def windows(batch):
        reach("windows", int(batch.max()))
        return batch * torch.rand(())

    outputs = instep.predict(scores, data, batch_size=4, eval=False, progress=False)
    volumes = [torch.full((1, 9), float(n)) for n in range(3)]
    blended = [
        checksum(x) for _, x in instep.predict_windows(windows, volumes, size=4, progress=False)
    ]
    report(seen, digest(model), instep.once(lambda: (checksum(outputs), blended)))


def training(**options):
    torch.manual_seed(0)
    model, data = network(), torch.randn(36, 4)
    if NAME.startswith("sharded") and instep.world_size() > 1:
        torch.distributed.fsdp.fully_shard(model)
    report(train(model, data, int(os.environ.get("EPOCHS", 6)), **options), digest(model))


def on_standin():
    def all_to_all(*args, **kwargs):
        reach("sum")
        return plain(*args, **kwargs)

    plain, torch.distributed.all_to_all = torch.distributed.all_to_all, all_to_all
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    model, data = network().to("standin"), torch.randn(36, 4).to("standin")
    report(train(model, data, 6), digest(model))


def failed_join():
    """The first newcomer dies as the group forms, and only rank 1 notices in time."""

    def set_up(member, *args):
        plain(member, *args)
        if member.view.number == 2 and instep.rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if member.view.number == 2 and instep.rank() == 1:
            raise instep.PeerLostError("rank 2 has died", ranks=[2])

    plain, Member._set_up = Member._set_up, set_up
    training()


def sharded():
    training(checkpoint=FOLDER / "checkpoint")


def sharded_without_checkpoint():
    training()


def forgetful():
    training(forgets=True)


def federated():
    def local(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        reach("client", client.state["turns"])
        model.bias.data += client.state["turns"] * torch.rand(4)
        return 1

    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    list(instep.federated.rounds(model, local, rounds=4, clients=4, checkpoint=FOLDER / "rounds"))
    report(digest(model))


def labelling():
    def oracle(ids):
        with (FOLDER / "asked").open("a") as file:
            print(*ids, file=file)
        return [(each, each % 2) for each in ids]

    torch.manual_seed(0)
    pool, model, ids = torch.randn(30, 4), nn.Linear(4, 2), []
    for round in instep.active.Loop(
        pool, budget=9, per_round=3, journal=FOLDER / "journal", oracle=oracle
    ):
        reach("round", len(ids := list(round.ids)))
        round.query(model, batch_size=8)
    report(ids, (FOLDER / "asked").read_text())


def refusals():
    model, found = nn.Linear(1, 1), []
    for call in (
        lambda: instep.combine(1),
        lambda: instep.all_gather(1),
        lambda: instep.Loader(range(4), global_batch_size=2),
        lambda: torch.distributed.all_reduce(torch.ones(1)),
        lambda: nn.parallel.DistributedDataParallel(model),
        lambda: instep.global_step(model, [], torch.sum),
        lambda: instep.predict(model, torch.ones(2, 1), batch_size=1, root=-7),
    ):
        try:
            call()
        except ValueError as error:
            found.append(str(error))
    report(*found)


def raising():
    instep.barrier()
    if instep.rank() == 1:
        raise KeyError("on purpose")
    while True:
        instep.barrier()


def poisoned():
    model = nn.Linear(1, 1)
    steps = instep.Steps(torch.arange(8.0)[:, None], global_batch_size=4, micro_batch_size=2)
    for _ in steps.epochs(1, {"model": model}):
        for step in steps:
            step.backward(
                model, lambda x: os.kill(os.getpid(), signal.SIGKILL) if 7 in x else model(x).sum()
            )


if __name__ == "__main__":
    import torch.distributed.fsdp

    instep.init()
    globals()[NAME]()
