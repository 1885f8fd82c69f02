"""The rounds, the budget, and the journal."""

import itertools
import json
import os
import resource
import signal
import threading
import time
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import die, launch, run, torchrun
from instep.active import CsvOracle, Loop, read_labels

POOL = [10.0 * id for id in range(20)]


def answer(ids):
    return [(id, id % 3) for id in ids]


def make(folder, pool=POOL, **options):
    """A loop that, after a first round, asks for the highest ids."""
    defaults = {"budget": 6, "per_round": 2, "oracle": answer, "strategy": torch.clone}
    return Loop(pool, journal=folder, **{**defaults, **options})


def finish(folder, **options):
    rounds = []
    for round in make(folder, **options):
        assert [round.dataset[j] for j in range(len(round.dataset))] == [
            (POOL[id], label) for id, label in zip(round.ids, round.labels, strict=True)
        ]
        rounds.append((round.number, round.ids, round.is_last))
        round.query(torch.clone)
    return rounds


def sizes(rounds):
    assert [is_last for *_, is_last in rounds] == [False] * (len(rounds) - 1) + [True]
    return [len(ids) for _, ids, _ in rounds]


def test_the_budget_is_exact_on_every_rank(tmp_path, hosts):
    def job():
        def skipping(ids):
            return [(id, None if id in (19, 17, 16) else 0) for id in ids]

        assert sizes(finish(tmp_path / "short", budget=7, per_round=3)) == [3, 6, 7]
        assert sizes(finish(tmp_path / "one", budget=1)) == [1]
        assert sizes(finish(tmp_path / "runs out", budget=99, per_round=9)) == [9, 18, 20]
        skips = {"oracle": skipping, "initial": {3: 0, 15: None}}
        assert finish(tmp_path / "skips", budget=3, per_round=3, **skips) == [
            (0, [3], False),
            (1, [3, 18], False),
            (2, [3, 18], False),
            (3, [3, 18], False),
            (4, [3, 14, 18], True),
        ]
        assert sizes(finish(tmp_path / "skips", budget=99, per_round=99, **skips)) == [3, 16]
        assert next(iter(make(tmp_path / "skips"))).skipped == [15, 16, 17, 19]

    run(job, 3, hosts=hosts)


def test_ask_labels_the_users_own_selection(tmp_path):
    def job():
        for round in make(tmp_path, budget=5, initial={4: 1}):
            if round.number == 0:
                for ids, message in [
                    ([4], "samples 4 are already labelled"),
                    ([20], "id 20, but the pool's are 0 to 19"),
                    ([], "at least one"),
                    ([1.0], "must be an integer"),
                    (torch.tensor([True]), "must be an integer"),
                ]:
                    with pytest.raises((TypeError, ValueError), match=message):
                        round.ask(ids)
            round.ask(torch.tensor([9, 2, 9, 7]) + 10 * round.number)
            if not round.is_last:
                with pytest.raises(RuntimeError, match="has made its query"):
                    round.query(torch.clone)
        assert (round.ids, round.labels) == ([2, 4, 7, 9, 19], [2, 1, 1, 0, 1])
        with pytest.raises(RuntimeError, match=r"round 2 ended without round\.query"):
            list(make(tmp_path, budget=9))
        with pytest.raises(instep.MismatchError, match=r"ids=.\[1\]"):
            next(iter(make(tmp_path, budget=9))).ask([instep.rank()])

    run(job, 2)


def test_a_validation_set_comes_first_and_stays_apart(tmp_path):
    def study(name, pool=POOL, budget=9, **options):
        asked, rounds = [], []

        def oracle(ids):
            asked.append(ids)
            return {id: None if (len(asked), id) == (1, ids[0]) else pool[id] for id in ids}

        for round in make(tmp_path / name, pool, budget=budget, oracle=oracle, **options):
            held = [pool[id] for id in round.validation.ids]
            assert list(round.validation) == [(each, each) for each in held]
            assert not {*held} & {sample for sample, _ in round.dataset}
            rounds.append((round.number, len(round.ids), sorted(held)))
            if not round.is_last:
                with pytest.raises(ValueError, match="or held"):
                    round.ask(round.validation.ids[:1])
            round.query(torch.clone)
        return asked, rounds

    def job():  # Only rank 0's oracle is asked.
        asked, rounds = study(f"on {instep.world_size()}", validation=4)
        return instep.broadcast(asked), rounds

    asked, rounds = job()
    held = sorted(POOL[id] for id in asked[0][1:] + asked[1])
    assert list(map(len, asked)) == [4, 1, 2, 2, 1]
    assert rounds == [(0, 2, held), (1, 4, held), (2, 5, held)]
    assert run(job, 3) == [(asked, rounds)] * 3
    assert sorted(read_labels(tmp_path / "on 1", part="validation").values(), key=str)[4:] == [None]
    assert len(read_labels(tmp_path / "on 1", part="training")) == 5
    assert study("on 1", POOL[::-1], budget=99)[1][-1][1:] == (14, held)


def test_a_model_can_choose_the_first_labels(tmp_path):
    def first_round(**options):
        return next(iter(make(tmp_path, **options)))

    assert first_round(first="query").ids == first_round(first="query").ids == []
    assert finish(tmp_path, budget=4, first="query") == [
        (0, [], False),
        (1, [18, 19], False),
        (2, [16, 17, 18, 19], True),
    ]
    assert first_round().number == 2
    finish(tmp_path / "held", budget=3, validation=2, first="query")
    assert len(read_labels(tmp_path / "held", part="training")) == 1


def test_logged_numbers_outlive_a_restart(tmp_path):
    def job(budget, factor):
        for round in (loop := make(tmp_path, budget=budget)):
            round.log(accuracy=torch.tensor(factor * round.number), loss=float("nan"))
            with pytest.raises(TypeError, match="note must be a number"):
                round.log(note="good")
            round.query(torch.clone)
        round.log(self=7)
        return loop.curve

    assert run(job, 2, 4, 1) == [{"accuracy": [(2, 0), (4, 1)], "self": [(4, 7)]}, {}]
    assert job(6, 10) == {"accuracy": [(2, 0), (4, 10), (6, 20)], "self": [(4, 7), (6, 7)]}


def test_ranks_that_disagree_are_named(tmp_path):
    def budgets():
        make(tmp_path / "a", budget=4 + instep.rank())

    def one_forgets_to_query():
        for round in make(tmp_path / "b"):
            if instep.rank():
                round.query(torch.clone)

    for job in (budgets, one_forgets_to_query):
        assert [type(outcome.error) for outcome in launch(job, 2)] == [instep.MismatchError] * 2


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    for options, message in [
        ({"budget": 0}, "budget must be at least 1"),
        ({"per_round": 2.0}, "per_round must be an integer"),
        ({"strategy": "best"}, "one of random, least_confidence"),
        ({"task": "boxes"}, 'task must be "classification"'),
        ({"candidates": 1}, "candidates must be at least 2"),
        ({"validation": 6}, "validation=6 leaves no room"),
        ({"validation": -1}, "must not be negative"),
        ({"first": "best"}, 'first must be "random" or "query"'),
        ({"wait": 5}, "wait must be True or False"),
        ({"task": "regression", "initial": {1: "cat"}}, "sample 1, 'cat', is not a finite number"),
        ({"oracle": None}, "oracle must be callable"),
        ({"pool": []}, "pool is empty"),
        ({"pool": iter(POOL)}, r"len\(pool\)"),
        ({"initial": [1]}, "initial must be a dict"),
        ({"initial": {-1: 0}}, "initial has id -1"),
        ({"initial": {1: object()}}, "label of sample 1"),
        ({"initial": dict(answer(range(7)))}, "7 labels, but budget"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make(tmp_path / "journal", **options)
    assert not list(tmp_path.iterdir())


def test_a_failing_oracle_loses_nothing_and_leaves_the_group_usable(tmp_path):
    def job():
        calls = []

        def oracle(ids):
            calls.append(ids)
            yield ids[0], 0
            if len(ids) > 1:
                raise ConnectionError("the service is down")

        for round in make(tmp_path, budget=5, oracle=oracle, initial={0: 0}):
            if not round.is_last:
                with pytest.raises(instep.RemoteError if instep.rank() else ConnectionError):
                    round.query(torch.clone)
            if round.number == 0:  # In round 1 the loop itself finishes the query.
                round.query(torch.clone)
        return round.ids, calls

    ids = [0, 16, 17, 18, 19]
    assert run(job, 2) == [(ids, [[19, 18], [18], [17, 16], [16]]), (ids, [])]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(19, 1)], "no label for samples 18"),
        ([(5, 1), (19, 1)], "label 1 for sample 5, which it was not asked for"),
        ([7, (19, 1)], "pairs, but gave 7"),
        ([(18, {2}), (19, 1)], "label of sample 18"),
        ([(18, 0), (18, 2), (19, 1)], "two different labels for sample 18"),
    ],
)
def test_a_bad_answer_is_named_and_the_good_ones_are_kept(tmp_path, answers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        finish(tmp_path, budget=3, initial={0: 0}, oracle=lambda ids: answers)
    (round,) = make(tmp_path, budget=3, oracle=lambda ids: dict.fromkeys(ids, 9))
    assert round.labels == [0, 9, 1]


def test_labels_come_back_as_they_were_given(tmp_path):
    kept = [0, 2.5, False, "thé\n\u2028\udc80", [1, (2, None)], {1: {"a": np.float32(0.5)}}]
    kept += [torch.eye(2).half(), torch.tensor(0.1), torch.ones(0, 4), np.eye(2, dtype="u1")]
    given = [*kept, torch.tensor(3), np.int32(4)]
    options = {"pool": given, "budget": 99, "per_round": 99}
    (first,) = make(tmp_path, oracle=lambda ids: enumerate(given), **options)
    (resumed,) = make(tmp_path, oracle=pytest.fail, initial=dict(enumerate(given)), **options)
    assert repr(first.labels) == repr(resumed.labels) == repr([*kept, 3, 4])


@pytest.mark.parametrize("labels_before_the_kill", [1, 4, 5])
def test_a_killed_job_resumes_on_other_ranks(tmp_path, labels_before_the_kill):
    log = tmp_path / "asked"
    log.touch()

    def job(limit):
        def oracle(ids):
            for id, label in answer(ids):
                if len(log.read_text().split()) == limit:
                    die()
                with log.open("a") as file:
                    print(id, file=file)
                yield id, label

        return finish(tmp_path / "killed", oracle=oracle)

    root, other = launch(job, 2, labels_before_the_kill)
    assert (root.exit_code, type(other.error)) == (-signal.SIGKILL, instep.PeerLostError)
    whole = finish(tmp_path / "whole")
    assert run(job, 3, None) == [whole[labels_before_the_kill // 2 :]] * 3
    assert sorted(map(int, log.read_text().split())) == whole[-1][1]


@pytest.mark.filterwarnings("ignore:.*is cut short")
@pytest.mark.parametrize("initial", [None, {3: "é", 5: 0}])
def test_a_journal_cut_at_any_byte_resumes_to_the_same_end(tmp_path, monkeypatch, initial):
    monkeypatch.setattr(os, "fdatasync", lambda file: None)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    path, asked = tmp_path / "journal.jsonl", []
    options = {"initial": initial, "oracle": lambda ids: asked.extend(ids) or answer(ids)}
    last = finish(tmp_path, budget=4, **options)[-1]
    whole, all_asked = path.read_bytes(), asked.copy()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        asked.clear()
        assert finish(tmp_path, budget=4, **options)[-1] == last
        assert path.read_bytes() == whole
        kept = sum(
            line.startswith(b'{"id"') and line.endswith(b"}") for line in whole[:size].split(b"\n")
        )
        assert asked == all_asked[kept:]


def test_the_query_and_each_label_are_synced_before_the_oracle_goes_on(tmp_path, monkeypatch):
    synced = []
    path = tmp_path / "journal.jsonl"
    monkeypatch.setattr(os, "fdatasync", lambda _: synced.append(path.read_text().splitlines()[-1]))

    def oracle(ids):
        assert json.loads(synced[-1]) == {"round": 1, "query": [19, 18], "digests": ANY, "crc": ANY}
        for id in ids:
            yield id, "cat"
            assert json.loads(synced[-1]) == {"id": id, "label": "cat", "crc": ANY}

    assert sizes(finish(tmp_path, budget=3, oracle=oracle, initial={0: 0})) == [1, 3]


def test_a_full_disk_leaves_no_half_line(tmp_path):
    def job():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for round in make(tmp_path, budget=4):
            if not round.is_last:
                room = (tmp_path / "journal.jsonl").stat().st_size + 5
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                with pytest.raises(OSError, match="too large"):
                    round.query(torch.clone)
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            round.query(torch.clone)

    run(job, 1)
    assert sizes(finish(tmp_path, budget=4, oracle=pytest.fail)) == [4]


def test_another_budget_continues_or_cuts_a_run_short(tmp_path):
    whole = finish(tmp_path / "whole", budget=8)
    finish(tmp_path, budget=4)
    assert sizes(finish(tmp_path, budget=3, oracle=pytest.fail)) == [4]
    with pytest.raises(ZeroDivisionError):
        finish(tmp_path, budget=8, oracle=lambda ids: 1 / 0)
    assert finish(tmp_path, budget=4, oracle=pytest.fail) == [(1, whole[1][1], True)]
    assert sizes(finish(tmp_path, budget=5)) == [5]
    assert finish(tmp_path, budget=8) == whole[2:]


def test_a_journal_that_does_not_fit_is_refused_and_left_alone(tmp_path):
    finish(tmp_path, initial={1: 0})
    path = tmp_path / "journal.jsonl"
    whole = path.read_text()
    for text, options, message in [
        (whole + '{"id', {"pool": range(19)}, "pool of 20 samples, but this pool has 19"),
        (whole, {"initial": {1: 2}}, "initial differs .* samples 1"),
        (whole.replace('"version": 3', '"version": 4'), {}, "format version 4"),
        (whole.replace('"id": 19,', '"id": 19'), {}, "line 4 of .* is damaged"),
        (whole.replace('"id": 19,', '"id": 18,'), {}, 'line 4 .* does not fit its "crc"'),
        (whole + '{"id": 7, "label": 0}', {}, "7 was never asked for"),
        ("notes\n", {}, "is not an instep active-learning journal"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            make(tmp_path, **options)
        assert path.read_text() == text


def test_a_journal_is_held_by_its_job_and_not_by_that_jobs_children(tmp_path):
    holder = make(tmp_path)
    root, other = launch(make, 2, tmp_path)
    assert "held by a running job" in str(root.error)
    assert isinstance(other.error, instep.RemoteError)
    holder.close()

    def job():
        for _ in make(tmp_path):
            reader, writer = os.pipe()
            if os.fork() == 0:  # Like a loader worker, and ended with the job.
                os.write(writer, b"x")
                signal.pause()
            os.read(reader, 1)
            break
        return sizes(finish(tmp_path))

    assert run(job, 1) == [[2, 4, 6]]


def test_ranks_wait_for_a_person_with_a_sheet_and_train_on_the_labels(tmp_path):
    pool = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    truth = (pool[:, 0] > 0).long().tolist()

    def person():
        for number in itertools.count(1):
            while not (sheet := tmp_path / f"sheet-{number:03}.csv").exists():
                time.sleep(0.02)
            ids = [int(line[:-1]) for line in sheet.read_text().split()[1:]]
            rows = "".join(f"{id};{['NO', 'Yes'][truth[id]]}\r\n" for id in sorted(ids))
            sheet.write_text(f"ID;Label\r\n{rows}", encoding="utf-16")

    def job(journal, uses_sheets):
        if uses_sheets and instep.rank() == 0:
            threading.Thread(target=person, daemon=True).start()
        sheets = CsvOracle(tmp_path, classes=["no", "yes"])
        oracle = sheets if uses_sheets else lambda ids: [(id, truth[id]) for id in ids]
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(4, 2))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for round in Loop(pool, budget=11, per_round=4, journal=journal, oracle=oracle):
            for (inputs, labels), weight in instep.Loader(round.dataset, global_batch_size=5):
                optimiser.zero_grad()
                (nn.functional.cross_entropy(model(inputs), labels) * weight).backward()
                optimiser.step()
            round.query(model)
        assert round.labels == [truth[id] for id in round.ids]
        return round.ids, model.module.weight.detach()

    (expected,) = run(job, 1, tmp_path / "alone", False)
    torch.testing.assert_close(run(job, 3, tmp_path / "three", True), [expected] * 3)


@pytest.mark.slow
def test_the_example_learns_and_draws(tmp_path):
    picture = tmp_path / "curve.png"
    output = torchrun("examples/active_learning.py", 2, "--budget", 90, "--picture", picture)
    accuracy = {line.split()[0]: float(line.split()[-1][:-1]) for line in output.splitlines()[:2]}
    assert accuracy["herding"] > accuracy["random"] > 70
    assert picture.read_bytes().startswith(b"\x89PNG")
