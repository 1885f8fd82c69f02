"""Kills and stops the processes of `instep run` at random moments: lost_ranks.py [FAULTS] [SEED].

Victims may be members, newcomers or writers of a checkpoint, and now and then a whole host
goes with its launcher. One rank is spared, and its descriptors, threads and memory must not grow.
Then the link between the hosts, which are network namespaces, is cut once for every 100 faults. The
job must end with an undisturbed process's bits. Takes root.
"""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import instep
from instep._torch.objects import checksum

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import linked_hosts


def train(folder, epochs=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 8))
    optimizer, data = torch.optim.Adam(model.parameters()), torch.randn(600, 8)
    steps = instep.Steps(data, global_batch_size=30, micro_batch_size=5, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "seen": 0.0}
    for _ in steps.epochs(epochs or 1 << 30, state, None if epochs else folder / "saved"):
        for step in steps:
            state["seen"] += step.backward(model, lambda x: (model(x) - x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0 if epochs else 0.01)
        state["seen"] += instep.predict(model, data, batch_size=99, root=None).sum().item()
        if not epochs and instep.once((folder / "enough").exists):
            break
    return steps.epoch, state["seen"], [checksum(each) for each in model.state_dict().values()]


def children(launcher):
    return [
        int(x)
        for x in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    ]


def footprint(pid):
    counts = [len(list(Path(f"/proc/{pid}/{kind}").iterdir())) for kind in ("fd", "task")]
    return [*counts, int(Path(f"/proc/{pid}/statm").read_text().split()[1]) >> 8]


def disturb(folder, faults, dice, stack):
    def launch(host):
        words = ["run", "--job", folder / "job", "--ranks", "2", "--start", "4", "--patience", "3"]
        line = [sys.executable, "-m", "instep", *words, __file__, "train", folder]
        env = os.environ | {"INSTEP_HOST_TIMEOUT": "3", "INSTEP_ADDRESS": linked_hosts.DEVICE}
        inside = ["ip", "netns", "exec", hosts.names[host]]
        launcher = subprocess.Popen([*inside, *line], env=env, stderr=log)
        stack.callback(launcher.kill)
        return launcher

    def living():
        assert all(each.poll() is None for each in launchers), (folder / "log").read_text()[-3000:]
        return launchers

    def await_ranks(counts):
        deadline = time.monotonic() + 200
        while re.findall(r"going on with (\d)", (folder / "log").read_text())[-1] not in counts:
            assert living() and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.05)

    hosts = stack.enter_context(linked_hosts.LinkedHosts())
    log = stack.enter_context((folder / "log").open("w"))
    launchers, prints = [launch(0), launch(1)], []
    while living() and not list(folder.glob("saved/checkpoint-*")):
        time.sleep(0.1)
    spared = children(launchers[0])[0]
    for number in range(1, faults + 1):
        while not (victims := [x for each in living() for x in children(each) if x != spared]):
            time.sleep(0.05)
        # Newcomers that keep dying are started ever later, so some must get in.
        time.sleep(dice.expovariate(3) + (len(victims) < 3))
        for mark in folder.glob("job/*/died.*"):  # By chance, two kills may hit one micro-batch.
            mark.unlink(missing_ok=True)
        if number % 100 == 0:
            launchers[1].kill()
            launchers[1].wait()
            launchers[1] = launch(1)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(dice.choice(victims), signal.SIGKILL if number % 30 else signal.SIGSTOP)
        assert spared in children(launchers[0]), (folder / "log").read_text()[-3000:]
        prints.append(footprint(spared))
    for _ in range(faults // 100):  # Either side may be the one that goes on.
        await_ranks("4")
        hosts.cut()
        await_ranks("123")
        time.sleep(dice.uniform(0, 5))
        hosts.mend()
    (folder / "enough").touch()
    assert [each.wait(300) for each in launchers] == [0, 0], (folder / "log").read_text()[-3000:]
    return prints


def main(faults=1000, seed=0):
    if not linked_hosts.is_possible():
        raise SystemExit("this needs iproute2, and the privilege to make network namespaces")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        prints = disturb(folder := Path(name), faults, random.Random(seed), stack)
        found, log = torch.load(folder / "result"), (folder / "log").read_text()
        assert found == train(folder, found[0]), "the bits differ"
    third = len(prints) // 3
    middle, last = (torch.tensor(each).amax(0) for each in (prints[third:-third], prints[-third:]))
    losses, joins = log.count("lost rank"), log.count("joined")
    print(f"{faults} faults, {faults // 100} cuts: {losses} losses, {joins} joins, the same bits")
    print(f"descriptors, threads and MiB went from {middle.tolist()} to {last.tolist()}")
    assert (last <= middle * 1.1 + 8).all()


if __name__ == "__main__" and sys.argv[1:2] == ["train"]:
    result = train(Path(sys.argv[2]))
    instep.once(lambda: torch.save(result, Path(sys.argv[2], "result")))
elif __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
