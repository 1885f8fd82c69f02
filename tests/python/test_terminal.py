"""Every workflow with its progress bar showing, on a pseudo-terminal that two ranks share."""

import contextlib
import io
import multiprocessing
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tqdm import tqdm

import instep
from federated_kit import Numbers, add_one
from harness import run
from instep import federated
from instep.active import Loop

COLUMNS = 80  # What instep assumes of a terminal that gives no size.
PAUSE = 0.15  # Two of these make work long enough for a bar.


def screen_of(output):
    """The lines that a terminal shows after `output`."""
    lines, row, column = [[]], 0, 0
    for token in re.findall(r"(?s)\x1b\[\d*[A-Z]|.", output):
        if token == "\r":
            column = 0
        elif token == "\n":
            row += 1
        elif token == "\x1b[A":
            row -= 1
        elif len(token) > 1:
            assert token.endswith("C")
            column = min(column + int(token[2:-1]), COLUMNS - 1)
        else:
            if column == COLUMNS:
                row, column = row + 1, 0
            lines += [[] for _ in range(row + 1 - len(lines))]
            lines[row] += " " * (COLUMNS - len(lines[row]))
            lines[row][column] = token
            column += 1
    return ["".join(line).rstrip() for line in lines]


def on_a_terminal(job, **options):
    """The ranks' results, and the screen."""
    master, slave = os.openpty()
    path = os.ttyname(slave)

    def attached():
        sys.stdout = sys.stderr = os.fdopen(os.open(path, os.O_WRONLY | os.O_NOCTTY), "w", 1)
        return job()

    def read_all():
        output = b""
        with contextlib.suppress(OSError):  # How a terminal says that all have closed it.
            while chunk := os.read(master, 1 << 16):
                output += chunk
        os.close(master)
        return output.decode()

    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(read_all)
        try:
            results = run(attached, 2, **options)
        finally:
            os.close(slave)
        return results, screen_of(output.result())


def slowly(value):
    time.sleep(PAUSE)
    return value


def slow_train(model, client):
    return slowly(add_one(model, client))


def prepare(folder):
    return len(instep.prepare(range(4), lambda each: [slowly(each)] * 2, cache=folder, version=1))


def predict(_):
    return instep.predict(slowly, range(4), batch_size=1, root=None).tolist()


def assemble(_):
    pieces = (slowly((key, instep.rank(), torch.tensor(key))) for key in range(2))
    volumes = {key: each.tolist() for key, each in instep.assemble(pieces, sizes=[2, 2])}
    return instep.broadcast(volumes)


def predict_windows(_):
    found = instep.predict_windows(slowly, [torch.ones(1, 3), torch.ones(1, 1)], size=1)
    return instep.broadcast([output.tolist() for _, output in found])


def global_step(_):
    batches = (slowly(([id], torch.ones(1, 2))) for id in range(instep.rank(), 4, 2))
    encoder = torch.nn.Linear(2, 1)
    instep.global_step(encoder, batches, torch.sum, progress=True)
    return encoder.bias.grad.item()


def loop(folder):
    options = {"budget": 2, "per_round": 1, "strategy": torch.clone}
    for round in Loop(range(5), journal=folder, oracle=lambda ids: [(ids[0], 0)], **options):
        round.query(slowly, batch_size=1)
    return len(set(round.ids))


def rounds(_):
    model = Numbers()
    list(federated.rounds(model, slow_train, rounds=1, clients=4))
    return model.value


def asynchronous(_):
    model = Numbers()
    list(federated.asynchronous(model, slow_train, updates=4, strategy=federated.FedBuff(1)))
    return model.value


WORKFLOWS = {
    prepare: (8, r"prepare: 100%.* 4/4 "),
    predict: ([0, 1, 2, 3], r"predict: 100%.* 4/4 "),
    assemble: ({0: [0, 0], 1: [1, 1]}, r"assemble: 100%.* 4/4 "),
    predict_windows: ([[[1, 1, 1]], [[1]]], r"predict_windows: 100%.* 2.00/2.00 "),
    global_step: (4, r"global_step: 4it "),
    loop: (2, r".*query: 100%.* 4/4 "),
    rounds: (1, r"rounds: 100%.* 4/4 "),
    asynchronous: (4, r"asynchronous: 100%.* 4/4 "),
}


@pytest.mark.slow
def test_every_workflow_gives_its_result_and_leaves_one_full_bar(tmp_path, hosts):
    def job():
        return [workflow(tmp_path / workflow.__name__) for workflow in WORKFLOWS]

    results, screen = on_a_terminal(job, hosts=hosts)
    assert results == [[result for result, _ in WORKFLOWS.values()]] * 2
    assert len(screen) == len(WORKFLOWS), screen
    for line, (_, bar) in zip(screen, WORKFLOWS.values(), strict=True):
        assert re.match(bar, line), screen


def test_a_line_from_any_rank_stands_alone():
    def job():
        def talking(batch):
            time.sleep(2 * PAUSE)
            os.write(sys.stdout.fileno(), f"saw {batch.item()}\n".encode())
            return batch

        instep.predict(talking, range(4), batch_size=1)

    _, screen = on_a_terminal(job)
    bars = [line for line in screen if line.startswith("predict:") and line.endswith("]")]
    assert len(bars) > 1
    assert sorted(set(screen) - set(bars)) == [f"saw {sample}" for sample in range(4)]


def test_a_line_may_come_after_any_write_of_the_bar():
    class Interrupted(io.TextIOWrapper):
        def write(self, text):
            return super().write(f"{text}line\n" if "predict" in text else text)

    def job():
        sys.stderr = Interrupted(sys.stderr.buffer, line_buffering=True)
        predict(None)

    _, screen = on_a_terminal(job)
    bars = [line for line in screen if line.startswith("predict:") and line.endswith("]")]
    assert screen.count("line") == len(bars) > 0


def test_a_bar_outlasts_any_number_of_other_counters():
    def job():
        model, errors, weights = Numbers(), [], []
        for round in federated.rounds(model, add_one, rounds=70, clients=6):
            weights.append(round.weight)
            with pytest.raises((ZeroDivisionError, instep.RemoteError)) as caught:
                instep.predict(lambda _: 1 / 0, [0], batch_size=1)
            errors.append(caught.value)  # Its traceback keeps the call's objects alive.
        return weights, model.value

    assert on_a_terminal(job)[0] == [([6] * 70, 70)] * 2


def test_a_bar_leaves_nothing_behind_and_shares_the_screen_with_the_users():
    def job():
        multiprocessing.set_start_method(None, force=True)
        threads = threading.enumerate()
        predict(None)
        assert threading.enumerate() == threads
        assert multiprocessing.get_start_method(allow_none=True) is None
        assert tqdm.monitor_interval > 0
        tqdm.set_lock(threading.RLock())
        for _ in tqdm([0], "epochs", disable=instep.rank() > 0, ncols=60, nrows=24):
            predict(None)

    _, screen = on_a_terminal(job)
    assert [line.split("|")[0] for line in screen if line] == ["predict: 100%", "epochs: 100%"]
