"""`save` and `load`: other ranks and shards, kills, damage, and other jobs."""

import errno
import itertools
import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, launch, run, wait_for
from instep._support import files
from steps_kit import assert_same_bits, whole_state


def new_state(way="whole"):
    torch.manual_seed(0)
    data = torch.randn(60, 5)
    layers = nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 5)
    model = nn.Sequential(*layers)
    model[4].weight = model[0].weight
    for part in (model[2], model[3], model) if way == "sharded" else ():
        fully_shard(part)
    if way == "zero":
        model = DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]),
        "steps": instep.Steps(data, global_batch_size=12, micro_batch_size=3, shuffle=True),
        "seen/so far": [],
        "best": {"loss": torch.tensor(9.0), "at": (0, "start")},
    }


def train(folder, count, way="whole"):
    state = new_state(way)
    model, seen = state["model"], state["seen/so far"]
    assert instep.load(state, folder) == bool(seen)
    for step in itertools.islice(state["steps"], count):
        seen.append(step.backward(model, lambda batch: (model(batch) - batch).square().mean()))
        state["optimizer"].step()
        state["schedule"].step()
        model.zero_grad()
        state["best"] = {"loss": state["best"]["loss"] / 2, "at": (len(seen), "step")}
        instep.save(state, folder)
    return whole_state(model), seen, state["best"]


def newest(folder):
    return max(folder.glob("checkpoint-*"))


def test_a_run_goes_on_through_any_ranks_and_shards_to_the_same_bits(tmp_path):
    (unbroken,) = run(train, 1, tmp_path / "one", 5)
    for ranks, way in ((1, "whole"), (3, "sharded"), (2, "zero"), (2, "whole")):
        run(train, ranks, tmp_path / "many", 1, way)
    assert_same_bits(unbroken, *run(train, 2, tmp_path / "many", 1, "sharded"))
    assert len(list((tmp_path / "many").glob("check*"))) == 2
    paths = list(newest(tmp_path / "many").glob("model-*.safetensors"))
    assert len(paths) > 1
    weights = {name: each for path in paths for name, each in load_file(path).items()}
    assert torch.equal(weights["2.weight"], unbroken[0]["2.weight"])


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    def job(syncs):
        instep.load(state := {"model": nn.Linear(2, 2), "number": 0}, tmp_path)
        assert not state["number"] or state["model"].bias[0] == state["number"]
        left, sync = itertools.count(syncs, -1), files.sync
        files.sync = lambda path: sync(path) if next(left) else die()
        state["number"] += 1
        nn.init.constant_(state["model"].bias, state["number"])
        instep.save(state, tmp_path)
        return state["number"]

    outcomes = [launch(job, 1, syncs, backend=None)[0] for syncs in (9, 0, 1, 2, 3, 9)]
    assert [each.value for each in outcomes] == [1, None, None, None, None, 3]
    assert [each.exit_code for each in outcomes[1:5]] == [-signal.SIGKILL] * 4
    assert not list(tmp_path.glob(".*.part"))


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    def job():
        instep.save(state := {"weights": torch.ones(100_000)}, tmp_path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with pytest.raises((OSError, instep.RemoteError), match=os.strerror(errno.EFBIG)):
            instep.save({"weights": torch.zeros(100_000)}, tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return instep.load(state, tmp_path) and bool(state["weights"].all())

    assert run(job, 2) == [True, True]


def test_damage_is_named_and_changes_nothing(tmp_path):
    train(tmp_path, 2)
    for path in newest(tmp_path).iterdir():
        whole = path.read_bytes()
        for damaged in (whole[:-9], whole[:-30] + bytes([whole[-30] ^ 1]) + whole[-29:], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"{path.name} is damaged.*before it"):
                instep.load(state := new_state(), tmp_path)
            assert_same_bits(whole_state(state["model"]), whole_state(new_state()["model"]))
        path.write_bytes(whole)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code_and_a_newer_format_is_named(tmp_path):
    instep.save({"number": 1}, tmp_path)
    index = torch.load(path := newest(tmp_path) / "state.pt")
    for change, text in (
        ({"more": Runs(tmp_path / "ran")}, "damaged"),
        ({"version": 2}, "upgrade"),
    ):
        with path.open("w+b") as file:
            torch.save(index | change, file, pickle)
            files.add_trailer(file)
        with pytest.raises(ValueError, match=text):
            instep.load({}, tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(TypeError, match=r"state\['odd'\] cannot be loaded"):
        instep.save({"odd": [Runs(tmp_path / "ran")]}, tmp_path)


def test_a_state_that_does_not_fit_is_refused(tmp_path):
    instep.save({"model": nn.Linear(2, 2), "epoch": 3}, tmp_path)
    with pytest.raises(ValueError, match=r"'bias' is of shape \[3\] in it, but of shape \[2\]"):
        instep.load({"model": nn.Linear(2, 3)}, tmp_path)
    with pytest.raises(ValueError, match="no object 'other'"):
        instep.load({"other": nn.Linear(2, 2)}, tmp_path)
    with pytest.raises(TypeError, match="must be a dict"):
        instep.save(nn.Linear(2, 2), tmp_path)
    state = {}
    assert instep.load(state, tmp_path) and state == {"epoch": 3}
    assert not instep.load(state, tmp_path / "absent")


def test_a_second_job_is_refused(tmp_path):
    def job():
        alone = [torch.distributed.new_group([rank]) for rank in range(2)][instep.rank()]
        instep.load({}, tmp_path / "run", group=alone)
        instep.barrier()
        if instep.rank() == 0:
            instep.save({"owner": 0}, tmp_path / "run", group=alone)
            (tmp_path / "saved").touch()
        else:
            wait_for(tmp_path / "saved")
            with pytest.raises(instep.Error, match="held by a running job"):
                instep.save({"owner": 1}, tmp_path / "run", group=alone)

    run(job, 2)
    state = {}
    assert instep.load(state, tmp_path / "run") and state == {"owner": 0}
    run(lambda: instep.save({"owner": 2}, tmp_path / "run"), 1)
    with pytest.raises(instep.Error, match="changed by another job"):
        instep.save(state, tmp_path / "run")


def test_inside_once_a_whole_model_is_saved_and_a_sharded_one_refused(tmp_path):
    def job():
        instep.once(lambda: instep.save(new_state(), tmp_path))
        state = new_state("sharded")
        for call in (instep.save, instep.load):
            with pytest.raises((ValueError, instep.RemoteError), match="not inside once"):
                instep.once(lambda call=call: call(state, tmp_path))
        return instep.load(state, tmp_path)

    assert run(job, 2) == [True, True]
