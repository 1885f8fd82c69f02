"""Every stored format under every fault, as docs/formats.md describes them."""

import codecs
import errno
import fcntl
import io
import json
import os
import resource
import signal
import stat
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import RandomSampler

import instep
from harness import launch, run
from instep._support import files
from instep._torch import adapter

BINARY = bytes(range(256))


class Format:
    """`go(folder, steps)` works up to that step, resuming if it can, and returns what it has."""

    name = None
    is_text = False
    is_collective = True
    stride = 1
    """The damage tests try every so manyth byte."""

    def file(self, folder):
        (found,) = folder.rglob(self.name)
        return found

    def begin(self, folder):
        return self.go(folder, 1)

    def resume(self, folder):
        return self.go(folder, 1)


class Cache(Format):
    name = "*.entry"

    def go(self, folder, steps):
        def build(source):
            return [BINARY[: 9 * source] * source**3, source]

        return list(instep.prepare(range(1, steps + 1), build, cache=folder, version=1))


class Journal(Format):
    name, is_text = "journal.jsonl", True

    def start(self, folder, steps):
        return instep.active.Loop(
            range(9),
            budget=2 * steps,
            per_round=2,
            journal=folder,
            oracle=lambda ids: [(id, (id * 11, 'é"}\\')) for id in ids],
            strategy="random",
        )

    def go(self, folder, steps):
        for round in self.start(folder, steps):
            round.query()
        return round.ids, round.labels


class SheetRecord(Format):
    name, is_text, is_collective = ".sheet-001.json", True, False

    def go(self, folder, steps):
        for step in range(steps):
            instep.active.CsvOracle(folder, describe=lambda id: "x" * 99)([10 + step, 20 + step])
        return {path.name: path.read_text() for path in folder.glob("*.csv")}


class Checkpoint(Format):
    name, stride = "rounds.pt", 7

    def start(self, folder, steps):
        def train(model, client):
            model.weight.data += torch.rand(1, 2)
            return 1

        self.model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.ones_(self.model.weight)
        strategy = instep.federated.FedAvgM()
        return instep.federated.rounds(
            self.model, train, rounds=steps, clients=1, strategy=strategy, checkpoint=folder
        )

    def go(self, folder, steps):
        list(self.start(folder, steps))
        return self.model.weight.tolist()


class ReleasedCheckpoint(Checkpoint):
    """As format version 1 has it, with only the zip file's own checksums."""

    def begin(self, folder):
        result = super().begin(folder)
        torch.save(torch.load(self.file(folder)), self.file(folder))
        return result


class Adapter(Format):
    name, is_collective, stride = "*.so", False, 5

    def go(self, folder, steps):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("INSTEP_CACHE_DIR", str(folder))
            patch.setattr(adapter, "_compile", lambda: BINARY)
            for step in range(steps):
                patch.setattr(adapter, "_key", step.__str__)
                library = adapter.build()
        return library.read_bytes()


def keyed_loader():
    return instep.Loader(range(30), global_batch_size=4, keys=[i // 3 for i in range(30)])


class LoaderState(Format):
    """The user stores it; as JSON, nothing but its own checksum protects it."""

    name, is_text = "state.json", True

    def begin(self, folder):
        loader = keyed_loader()
        batches = iter(loader)
        next(batches), next(batches)
        (folder / self.name).write_text(json.dumps(loader.state_dict(), indent=1))
        return [batch.tolist() for batch, _ in batches]

    def resume(self, folder):
        loader, path = keyed_loader(), folder / self.name
        try:
            loader.load_state_dict(json.loads(path.read_bytes()))
            return [batch.tolist() for batch, _ in loader]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error


WRITTEN = [Cache(), Journal(), SheetRecord(), Checkpoint(), ReleasedCheckpoint(), Adapter()]
each_written = pytest.mark.parametrize("format", WRITTEN, ids=lambda each: type(each).__name__)


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


DAMAGE = {
    "cut": lambda data, step: [data[:at] for at in range(0, len(data), 3 * step)],
    "flip": lambda data, step: [flipped(data, at, at % 8) for at in range(0, len(data), step)],
    "last_byte": lambda data, _: [flipped(data, len(data) - 1, bit) for bit in range(8)],
    "other_file": lambda data, _: [b"notes", bytes(len(data)), data.decode("l1").encode("utf-16")],
    "editor": lambda data, _: [
        *(data.replace(b"\n", end) for end in (b"\r", b"\r\n")),
        *(codecs.BOM_UTF8 + data, data + b"\n\n"),
    ],
}


def contents(folder):
    """Without the cache's lock file, which stays."""
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != "locks")
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def refuse(*_):
    raise OSError(errno.ENOSYS, "not on this file system")


def take_away(patch, *abilities):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "not on this file system")

    if "locks" in abilities:
        patch.setattr(fcntl, "flock", refuse)
        patch.setattr(fcntl, "lockf", refuse)
    if "links" in abilities:
        patch.setattr(os, "link", refuse)
    if "folder_sync" in abilities:
        patch.setattr(os, "fsync", sync_files_only)


@pytest.mark.filterwarnings("ignore:.*is cut short")
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("format", [*WRITTEN, LoaderState()], ids=lambda each: type(each).__name__)
def test_damage_is_mended_or_refused_by_name_and_kept(format, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(os, "fdatasync", lambda _: None)
    expected = format.begin(tmp_path)
    path = format.file(tmp_path)
    for bad in DAMAGE[damage](path.read_bytes(), format.stride):
        path.write_bytes(bad)
        try:
            assert format.resume(tmp_path) == expected
        except ValueError as error:
            assert str(path) in str(error) and path.read_bytes() == bad
            assert not (format.is_text and damage == "editor")
            path.with_suffix(".damaged").unlink(missing_ok=True)
        else:
            is_rebuilt = isinstance(format, Cache | Adapter)
            is_continued = isinstance(format, Journal) and damage == "cut"
            assert is_rebuilt or is_continued or path.read_bytes() == bad


@each_written
def test_a_folder_in_the_files_place_is_named_and_kept(format, tmp_path):
    format.begin(tmp_path)
    path = format.file(tmp_path)
    path.unlink()
    path.mkdir()
    with pytest.raises(OSError) as caught:
        format.resume(tmp_path)
    assert str(path) in str(caught.value) and path.is_dir()


@each_written
def test_a_full_disk_is_named_and_changes_nothing(format, tmp_path):
    def job():
        sys.stderr = io.StringIO()  # pytest's is a file, to which the limit applies.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        # The limit also applies to the shared memory that a rank's first callback sets up.
        list(instep.federated.rounds(torch.nn.Linear(1, 1), lambda *_: 1, rounds=1))
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        errors = []
        for room in (0, 100, len(before[name]) - 5):  # Checksums vary in their digits.
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
            with pytest.raises((OSError, instep.RemoteError)) as caught:
                format.go(tmp_path, 2)
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            instep.barrier()
            assert str(tmp_path) in str(caught.value) and contents(tmp_path) == before
            errors.append(getattr(caught.value, "errno", None))
            instep.barrier()
        return errors, format.go(tmp_path, 2)

    format.begin(tmp_path)
    before, name = contents(tmp_path), str(format.file(tmp_path).relative_to(tmp_path))
    errors, results = zip(*run(job, 1 + format.is_collective), strict=True)
    assert [[each for each in by_rank if each] for by_rank in zip(*errors, strict=True)] == [
        [errno.EFBIG]
    ] * 3
    assert all(result == format.go(tmp_path / "unbroken", 2) for result in results)


@pytest.mark.parametrize("ability", ["locks", "links", "folder_sync"])
@each_written
def test_a_file_system_that_lacks_something(format, ability, tmp_path, monkeypatch):
    expected = format.go(tmp_path / "full", 2)
    take_away(monkeypatch, ability)
    format.begin(tmp_path / "poor")
    assert format.go(tmp_path / "poor", 2) == expected
    assert contents(tmp_path / "poor").keys() == contents(tmp_path / "full").keys()


@pytest.mark.parametrize("format", [Journal(), Checkpoint()], ids=["journal", "checkpoint"])
def test_a_second_job_is_refused_while_the_first_runs(format, tmp_path):
    first = iter(format.start(tmp_path, 3))
    next(first)
    before = contents(tmp_path)
    root, other = launch(lambda: type(format)().go(tmp_path, 3), 2)
    assert type(root.error) is instep.Error and str(format.file(tmp_path)) in str(root.error)
    assert isinstance(other.error, instep.RemoteError) and contents(tmp_path) == before
    first.close()
    assert run(lambda: type(format)().go(tmp_path, 3), 1) == [format.go(tmp_path / "alone", 3)]


@pytest.mark.parametrize("format", [Journal(), Checkpoint()], ids=["journal", "checkpoint"])
def test_without_locks_the_job_that_is_overtaken_stops(format, tmp_path, monkeypatch):
    take_away(monkeypatch, "locks")
    first = iter(format.start(tmp_path, 3))
    round = next(first)
    expected = type(format)().go(tmp_path, 3)
    before = format.file(tmp_path).read_bytes()
    with pytest.raises(instep.Error, match=f"{format.name} was changed by another job"):
        round.query() if isinstance(format, Journal) else next(first)
    assert format.file(tmp_path).read_bytes() == before
    assert type(format)().go(tmp_path, 3) == expected


@pytest.mark.parametrize("lacking", [(), ("locks",)], ids=["locks", "no_locks"])
def test_jobs_that_start_together_share_a_cache_an_adapter_and_a_folder_of_sheets(
    lacking, tmp_path
):
    def job():
        take_away(pytest.MonkeyPatch(), *lacking)
        alone = [dist.new_group([rank]) for rank in range(3)][instep.rank()]
        instep.barrier()
        for step in range(5):
            instep.active.CsvOracle(tmp_path / "sheets")([10 * instep.rank() + step])
        data = instep.prepare(range(5), range, cache=tmp_path / "cache", version=1, group=alone)
        return list(data), Adapter().go(tmp_path / "adapter", 2)

    samples = [sample for source in range(5) for sample in range(source)]
    assert run(job, 3) == [(samples, Adapter().go(tmp_path / "alone", 2))] * 3
    asked = [path.read_text().split()[1] for path in (tmp_path / "sheets").glob("*.csv")]
    assert sorted(asked) == sorted(f"{10 * rank + n}," for rank in range(3) for n in range(5))
    assert not list(tmp_path.rglob("*.part"))


def test_a_run_that_was_left_early_does_not_keep_its_process_from_resuming(tmp_path):
    left = Checkpoint().start(tmp_path, 3)
    next(left)
    assert Checkpoint().go(tmp_path, 3) == Checkpoint().go(tmp_path / "unbroken", 3)


def test_a_released_checkpoint_whose_tensor_is_marked_as_a_folder_is_refused(tmp_path):
    ReleasedCheckpoint().begin(tmp_path)
    data = (tmp_path / "rounds.pt").read_bytes()
    attributes = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + 38
    (tmp_path / "rounds.pt").write_bytes(flipped(data, attributes, 4))
    with pytest.raises(ValueError, match="is damaged"):
        Checkpoint().go(tmp_path, 1)


def test_a_checkpoint_in_a_read_only_folder_still_loads(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "read-only")

    expected = Checkpoint().go(tmp_path, 1)
    monkeypatch.setattr(files, "Lock", read_only)
    assert Checkpoint().go(tmp_path, 1) == expected


def test_a_person_may_edit_a_journal_and_a_typo_is_not_taken_for_a_torn_line(tmp_path):
    (first, _), labels = Journal().go(tmp_path, 1)
    path = tmp_path / "journal.jsonl"
    whole = path.read_bytes()
    path.write_bytes(mistyped := whole + b'{"id": %d, "label": cat}' % first)
    with pytest.raises(ValueError, match=r"line 5 of .* is damaged"):
        Journal().go(tmp_path, 1)
    assert path.read_bytes() == mistyped
    path.write_bytes(whole + b'{"id": %d, "label": "ca\0\0\0' % first)
    with pytest.warns(UserWarning, match="cut short.* the 2 answers"):
        assert Journal().go(tmp_path, 1)[1] == labels
    records = [json.loads(line) for line in whole.splitlines()] + [{"id": first, "label": "cat"}]
    lines = [json.dumps({key: each[key] for key in each if key != "crc"}) for each in records]
    path.write_text("\r".join(lines))  # As format version 1 has them, too.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [dict(zip(*Journal().go(tmp_path, 2), strict=True))[first] for _ in "ab"] == [
            "cat"
        ] * 2


def test_a_journal_that_an_editor_replaces_during_the_run_gets_no_label_lost(tmp_path):
    rounds = iter(Journal().start(tmp_path, 2))
    round, path = next(rounds), tmp_path / "journal.jsonl"
    (tmp_path / "saved").write_bytes(path.read_bytes())
    (tmp_path / "saved").replace(path)
    with pytest.raises(instep.Error, match="was changed by another job or program"):
        round.query()


def as_released(state):
    return {**state, "version": 1, "order": state["order"][0]}


@pytest.mark.parametrize(
    "change",
    [
        *({"legs": legs} for legs in ([[0, 0]], [[0, 2**31]], [[1, 1]], [], [[0, 1], [0, 2]], 3)),
        *({"batches": batches} for batches in (9, 0, -1, 1.0, None)),
        *({"epoch": epoch} for epoch in (2**64, -1, "1")),
        *({"order": order} for order in (None, 5, "x")),
        *({"settings": settings} for settings in (None, {}, {"seed": torch.ones(2)})),
        {"generator": "x"},
        {"version": 0},
    ],
    ids=str,
)
def test_an_impossible_loader_state_of_the_release_is_refused(change):
    def resume(state):
        loader = keyed_loader()
        loader.load_state_dict(state)
        return len(list(loader))

    loader = keyed_loader()
    next(iter(loader))
    assert resume(as_released(loader.state_dict())) == 7
    with pytest.raises(ValueError):
        resume(as_released(loader.state_dict()) | change)


def test_a_damaged_generator_in_a_loader_state_is_refused():
    sampler = RandomSampler(range(9), generator=torch.Generator())
    loader = instep.Loader(range(9), global_batch_size=3, sampler=sampler)
    state = loader.state_dict()
    changed = state["generator"].clone()
    changed[100] ^= 1
    for bad in (state | {"generator": changed}, as_released(state) | {"generator": changed[:9]}):
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(bad)


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("form", [dict, as_released])
def test_torchs_distributed_checkpoint_carries_a_loader_state(form, tmp_path):
    first, second = keyed_loader(), keyed_loader()
    next(iter(first))
    dcp.save({"loader": form(first.state_dict())}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"loader": second}, checkpoint_id=tmp_path, no_dist=True)
    assert second.state_dict() == first.state_dict()
