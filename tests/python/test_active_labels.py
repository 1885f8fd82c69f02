"""A label means what the person last said about that sample, whatever else changes."""

import json
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

import instep
from active_kit import cells, fill, impatient, visit  # noqa: F401
from harness import command, die, launch, run
from instep.active import CsvOracle, Loop, read_labels
from instep.active._labelling import sheet_folder

WORDS = list("abcdefgh")


class Run:
    """A script that is run again and again, and its sheets."""

    def __init__(self, folder):
        self.folder, self.journal = folder, folder / "journal"

    def sheet(self, number):
        return self.folder / f"sheet-{number:03}.csv"

    def go(self, pool=WORDS, classes=("cat", "dog"), **options):
        """The class of each labelled sample, and the samples that are still open."""
        oracle = CsvOracle(self.folder, classes=classes, show=pool.__getitem__)
        last, pending = visit(self.folder, pool, oracle, **options)
        named = {sample: classes[label] for sample, label in last.dataset} if last else None
        return named, [pool[id] for id in pending]


@pytest.fixture
def script(tmp_path):
    return Run(tmp_path)


def test_without_waiting_the_loop_ends_on_all_ranks_and_goes_on_later(script, hosts):
    def job():
        sheets = CsvOracle(script.folder, classes=["cat", "dog"]) if instep.rank() == 0 else None
        last, pending = visit(script.folder, range(9), sheets, lambda x: torch.stack([x, -x], 1))
        return last and (last.number, last.labels), pending

    first, other = run(job, 2, hosts=hosts)
    ids = fill(script.sheet(1), "cat")
    assert first == other == (None, ids)
    assert run(job, 3) == [(None, ids[1:])] * 3
    fill(script.sheet(1), "cat", "cat")
    after_a_round = run(job, 2)
    second = fill(script.sheet(2), "dog", "dog")
    assert after_a_round == [((0, [0, 0]), second)] * 2
    assert read_labels(script.journal) == dict.fromkeys(ids, 0)
    assert run(job, 1)[0][1] == []
    assert read_labels(script.journal) == dict.fromkeys(ids, 0) | dict.fromkeys(second, 1)
    samples = json.loads((script.folder / ".sheet-002.json").read_text())["samples"]
    sure = {id: round(torch.tensor(2.0 * id).sigmoid().item(), 3) for id in second}
    assert {int(id): each["guess"] for id, each in samples.items()} == {
        id: {"label": "cat", "confidence": sure[id]} for id in second
    }


def test_a_function_may_also_leave_a_query_open(tmp_path):
    _, (id,) = visit(tmp_path, WORDS, lambda ids: {ids[0]: 5}, budget=2)
    last, pending = visit(tmp_path, WORDS, lambda ids: {id: 5}, budget=2)
    assert (last.labels, pending) == ([5, 5], [])


def test_labels_can_be_read_while_a_job_writes_them(tmp_path):
    def oracle(ids):
        yield ids[0], None
        with (tmp_path / "journal.jsonl").open("r+b") as file:
            size = file.seek(0, 2)
            file.write(b'{"id": %d, "la' % ids[1])
            file.flush()
            assert read_labels(tmp_path) == {ids[0]: None}
            file.truncate(size)
        yield ids[1], "x"

    round = next(iter(Loop(WORDS, budget=2, per_round=2, journal=tmp_path, oracle=oracle)))
    assert read_labels(tmp_path) == {round.skipped[0]: None, round.ids[0]: "x"}
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        read_labels(tmp_path / "elsewhere")


def test_an_earlier_sheet_is_corrected_erased_spoilt_and_deleted(script, capsys):
    _, (one, two) = script.go()
    fill(script.sheet(1), "cat", "cat")
    _, (three, four) = script.go()
    fill(script.sheet(2), "dog", "dog")
    fill(script.sheet(1), "dog", "#NAME?")
    assert script.go() == ({one: "dog", two: "cat", three: "dog", four: "dog"}, [])
    assert "sheet-001.csv: correct this and save again:\n  row 3" in capsys.readouterr().err
    fill(script.sheet(1), "", "cat")
    assert script.go(budget=3) == ({two: "cat", three: "dog", four: "dog"}, [])
    fill(script.sheet(1), "cat")
    assert script.go(budget=3)[0][one] == "cat"
    script.sheet(1).unlink()
    assert len(script.go()[0]) == 4


@pytest.mark.parametrize("retyped", ["", "dgo"])
def test_a_cell_that_is_erased_or_spoilt_while_the_job_waits_is_awaited(script, retyped):
    saves = iter([("cat", ""), (retyped, "cat"), ("dog", "cat")])

    class Typing(CsvOracle):
        def _follow(self, query):
            for look, answers in enumerate(super()._follow(query)):
                yield answers
                if query.wanted and look % 4 == 3:
                    fill(script.sheet(1), *next(saves, ()))

    oracle = Typing(script.folder, classes=["cat", "dog"])
    visit(script.folder, WORDS, oracle, budget=2, wait=True)
    assert read_labels(script.journal) == dict(zip(cells(script.sheet(1)), [1, 0], strict=True))


def test_of_two_sheets_with_one_sample_the_later_change_counts(script):
    def go():
        return script.go("abc", budget=9, per_round=1)[0]

    for number in (1, 2):
        go()
        fill(script.sheet(number), "cat")
    go()
    (id,) = fill(script.sheet(1), "")
    fill(script.sheet(3), "cat")
    script.go("abcd", budget=9)
    assert id in fill(script.sheet(4), "dog", "dog")
    for sheet, labels in [(4, []), (1, ["cat"]), (4, ["DOG", "DOG"])]:
        fill(script.sheet(sheet), *labels)
        assert script.go("abcd")[0]["abcd"[id]] == ("cat" if sheet == 1 else "dog")


def test_a_correction_in_the_journal_holds_until_the_sheet_changes(script):
    script.go()
    id, _ = fill(script.sheet(1), "cat", "cat")
    script.go(budget=2)
    with (script.journal / "journal.jsonl").open("a") as file:
        print(json.dumps({"id": id, "label": 1}), file=file)
    assert script.go(budget=2)[0][WORDS[id]] == "dog"
    fill(script.sheet(1), "skip")
    script.go(budget=1)
    assert read_labels(script.journal)[id] is None


def test_labels_keep_their_names_when_the_classes_change(script):
    _, (one, two) = script.go(budget=2)
    fill(script.sheet(1), "cat", "dog")
    script.go(budget=2)
    script.sheet(1).unlink()
    for classes in (["ant", "dog", "bee", "cat"], ["dog", "cat"]):
        assert script.go(classes=classes, budget=2) == ({one: "cat", two: "dog"}, [])
    before = (script.journal / "journal.jsonl").read_bytes()
    with pytest.raises(ValueError, match="the class 'dog', which classes lacks"):
        script.go(classes=["cat", "hound"])
    assert (script.journal / "journal.jsonl").read_bytes() == before


def test_several_classes_are_a_tensor_that_follows_the_list(tmp_path):
    def labels(*classes):
        oracle = CsvOracle(tmp_path, classes=classes)
        visit(tmp_path, WORDS, oracle, task="multilabel", budget=2)
        return {id: each.tolist() for id, each in read_labels(tmp_path / "journal").items()}

    labels("a", "b", "c")
    one, two = fill(tmp_path / "sheet-001.csv", "a; c", "(none)")
    assert labels("a", "b", "c") == {one: [1, 0, 1], two: [0, 0, 0]}
    assert labels("c", "a", "d", "e") == {one: [1, 1, 0, 0], two: [0, 0, 0, 0]}


def test_a_regression_has_floats_that_a_loss_takes(tmp_path):
    given = [3, 2.5, torch.tensor(4), np.float32(0.5)]
    options = {"task": "regression", "per_round": 4}
    last, _ = visit(tmp_path, torch.ones(4, 1), lambda ids: enumerate(given), **options)
    with pytest.raises(ValueError, match="give the oracle no classes"):
        visit(tmp_path, WORDS, CsvOracle(tmp_path, classes=[1, 2]), **options)
    assert repr(last.labels) == "[3.0, 2.5, 4.0, 0.5]"
    (((inputs, targets), _),) = instep.Loader(last.dataset, global_batch_size=4)
    torch.nn.functional.huber_loss(torch.nn.Linear(1, 1)(inputs)[:, 0], targets).backward()


@pytest.mark.parametrize("seed", range(3))
def test_labels_and_sheets_follow_their_samples_through_any_changes(script, seed):
    draw, pool, classes = random.Random(seed), WORDS.copy(), ["cat", "dog"]
    said, rows = {}, {}
    for step in range(8):
        _, pending = script.go(pool, classes, budget=99, per_round=3)
        assert {pool[id]: classes[at] for id, at in read_labels(script.journal).items()} == said
        assert not said.keys() & set(pending)
        for sheet in sorted(script.folder.glob("*.csv")):
            shown = rows.setdefault(sheet, [pool[id] for id in cells(sheet)])
            shown = shown[: draw.randint(1, 4)]
            said.update((sample, draw.choice(classes)) for sample in shown)
            fill(sheet, *map(said.get, shown))
        pool += [f"new {step}", f"newer {step}"]
        classes.append(f"class {step}")
        draw.shuffle(pool)
        draw.shuffle(classes)


SAMPLES = {
    "views of a tensor": lambda n: torch.eye(99).bfloat16()[:, n],
    "arrays in dicts": lambda n: {"scan": np.eye(9)[n], "meta": np.array(["a", None])},
    "paths that end alike": lambda n: f"{n}/image.png",
    "images": lambda n: Image.new("L", (2, 2), n),
    "random transforms": lambda n: torch.rand(2) + np.random.rand() + random.random() + 9 * n,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SAMPLES)
def test_samples_of_every_kind_are_found_again(tmp_path, kind):
    class Pool(list):
        def __getitem__(self, id):
            return SAMPLES[kind](super().__getitem__(id))

    order = [0, 1, 2, 3, 3, 3]
    visit(tmp_path, Pool(order), lambda ids: {id: order[id] for id in ids}, budget=6)
    before = torch.get_rng_state()
    order = [3, 7, 2, 3, 0, 3, 1]
    last, _ = visit(tmp_path, Pool(order), pytest.fail, budget=6)
    assert (last.ids, last.labels) == ([0, 2, 3, 4, 5, 6], [3, 2, 3, 0, 3, 1])
    assert torch.equal(before, torch.get_rng_state())


def test_a_sample_that_is_found_nowhere_gives_its_label_to_no_other(tmp_path):
    def labelled(pool, budget=1, **options):
        oracle = lambda ids: {id: pool[id] for id in ids}  # noqa: E731
        last, _ = visit(tmp_path, pool, oracle, budget=budget, **options)
        return "".join(sample + label for sample, label in last.dataset)

    assert labelled("abc", 3) == "aabbcc"
    for pool in ("ABC", "xyABC", "aBC"):
        with pytest.raises(ValueError, match=r"1, 2 are found nowhere.*same_ids=True"):
            labelled(pool)
    assert labelled("ABC", same_ids=True) == "AaBbCc"
    assert labelled("CBA") == "CcBbAa"
    for pool, left in [("CxA", "CcAa"), ("A", "Aa")]:
        with pytest.warns(UserWarning, match="set aside"):
            assert labelled(pool) == left
    assert labelled("BCA") == "BbCcAa"
    with pytest.warns(UserWarning, match="samples 0, 2 .* set aside"):
        assert labelled("Cxy", same_ids=False) == "Cc"


def test_a_sample_that_cannot_be_known_keeps_its_id_only_in_a_pool_of_the_same_size(tmp_path):
    def ids(size, **options):
        pool = [lambda: None] * size
        return visit(tmp_path, pool, lambda ids: dict.fromkeys(ids, 0), **options)[0].ids

    first = ids(9)
    with pytest.raises(ValueError, match="same_ids=True"):
        ids(10)
    assert ids(9) == ids(10, same_ids=True) == first


def test_a_mask_is_stored_in_runs_and_follows_the_classes(tmp_path):
    mask = torch.zeros(300, 300, dtype=torch.int64)
    mask[10:50, 20:90], mask[100:, :] = 1, 2
    options = {"budget": 1, "per_round": 1, "journal": tmp_path, "initial": {0: mask}}
    list(Loop(WORDS, oracle=CsvOracle(tmp_path, classes=["none", "a", "b"]), **options))
    assert (tmp_path / "journal.jsonl").stat().st_size < 2000
    del options["initial"]
    list(Loop(WORDS, oracle=CsvOracle(tmp_path, classes=["none", "b", "new", "a"]), **options))
    assert torch.equal(read_labels(tmp_path)[0], torch.tensor([0, 3, 1])[mask])


def test_a_sheet_cannot_give_masks(tmp_path):
    with pytest.raises(ValueError, match="LabelStudioOracle has a brush"):
        visit(tmp_path, WORDS, CsvOracle(tmp_path, classes=["none", "a"]), task="segmentation")


def test_a_folder_that_is_emptied_during_a_run_gets_new_sheets(script):
    oracle, options = CsvOracle(script.folder), {"budget": 9, "per_round": 1, "wait": False}
    list(Loop(WORDS, journal=script.journal, oracle=oracle, **options))
    fill(script.sheet(1), "5")
    for round in Loop(WORDS, journal=script.journal, oracle=oracle, strategy="random", **options):
        for path in script.folder.glob("*sheet-*"):
            path.unlink()
        round.query()
    assert len(cells(script.sheet(2))) == 1


def test_earlier_sheets_are_not_read_again_for_each_query(script, monkeypatch):
    def parse(text):
        parsed.append(text)
        return text

    class Typing(CsvOracle):
        def _create(self, query):
            number, tickets = super()._create(query)
            fill(script.sheet(number), f"label {number}")
            return number, tickets

    parsed, reads, read_start = [], [], sheet_folder.read_start
    monkeypatch.setattr(sheet_folder, "_SECONDS_OF_A_TIMESTAMP", 999)
    monkeypatch.setattr(sheet_folder, "read_start", lambda x: reads.append(x) or read_start(x))
    visit(script.folder, range(99), Typing(script.folder, parse=parse), budget=20, per_round=1)
    assert len(parsed) == 20 and len(reads) <= 4 * 20


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_rank_that_dies_while_people_label_is_named(tmp_path, wrapped):
    def job():
        if instep.rank():
            threading.Thread(target=die_once_asked, daemon=True).start()
        sheets = CsvOracle(tmp_path)
        visit(tmp_path, WORDS, (lambda ids: sheets(ids)) if wrapped else sheets, wait=True)

    def die_once_asked():
        while not (tmp_path / "STATUS.txt").exists():
            time.sleep(0.01)
        die()

    error = launch(job, 2)[0].error
    assert isinstance(error, instep.PeerLostError) and "rank 1" in str(error)


def test_a_journal_and_sheets_of_format_version_1_gain_all_of_this(script):
    lines = [
        {"format": "instep active-learning journal", "version": 1, "pool_size": 8},
        {"round": 0, "query": [5, 1, 2]},
        *({"id": id, "label": label} for id, label in [(5, 0), (1, 0), (2, 0), (1, 1)]),
        {"round": 1, "query": [7]},
    ]
    script.journal.mkdir()
    (script.journal / "journal.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    for number, text in [(1, "5,cat\n1,cat\n2,dog\n"), (2, "7,\n")]:
        script.sheet(number).write_text(f"id,label\n{text}")
        record = {"version": 1, "ids": list(cells(script.sheet(number)))}
        (script.folder / f".sheet-{number:03}.json").write_text(json.dumps(record))
    assert read_labels(script.journal) == {1: 1, 2: 0, 5: 0}
    assert script.go() == (None, ["h"])
    fill(script.sheet(2), "cat")
    assert script.go(WORDS[::-1]) == ({"f": "cat", "b": "dog", "c": "dog", "h": "cat"}, [])


def test_what_is_shown_is_stored_as_it_looks(tmp_path):
    red = Image.new("RGB", (5, 2), (255, 0, 0))
    red.save(tmp_path / "red.tiff")
    ramp = torch.tensor([[0, 51, 255]], dtype=torch.uint8)
    reds = [red, np.array(red), torch.tensor(np.array(red)).permute(2, 0, 1) / 255]
    reds += [tmp_path / "red.tiff", str(tmp_path / "red.tiff")]
    ramps = [ramp, ramp[None] / 255, ramp * 4.0 - 1000, (ramp.numpy().astype(">i2") * 9)]
    ramps += [Image.fromarray(ramp.numpy().astype("u2") * 200)]
    oracle = CsvOracle(tmp_path, show=lambda id: ["=no such.png", *reds, *ramps])
    oracle([3])
    for path in (tmp_path / "samples").iterdir():
        path.write_bytes(b"")  # As a power cut may leave it.
    oracle([3])
    text, *images = json.loads((tmp_path / ".sheet-001.json").read_text())["samples"]["3"]["shown"]
    stored = [
        np.array(Image.open(tmp_path / "samples" / each["image"])).tolist() for each in images
    ]
    assert text == {"text": "=no such.png"}
    assert stored == [np.array(red).tolist()] * len(reds) + [ramp.tolist()] * len(ramps)


def test_only_what_needs_the_extra_asks_for_it(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["flask", "waitress", "PIL", "requests"]))
import instep, instep.__main__
instep.active.CsvOracle(".", show=str)([1])
sys.exit(instep.__main__.main())"""
    ended = command(sys.executable, "-c", program, "label", ".", cwd=tmp_path, check=False)
    assert ended.returncode == 1 and "pip install 'instep[label]'" in ended.stderr
    assert (tmp_path / "sheet-001.csv").exists()
