import collections
import dataclasses
import enum
import importlib.util
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import instep
from harness import command, die, launch, run, wait_for
from instep._job.lookup import acting_alone, communicator_of


class Builder:
    """Source n yields n samples. Every call leaves a line in a file, whichever process makes it."""

    def __init__(self, folder, before=lambda source, number: None):
        self.cache, self._log, self._before = folder / "cache", folder / "log", before

    def __call__(self, source):
        with self._log.open("a") as log:
            log.write(f"{source}\n")
        for number in range(int(Path(source).read_text()) if isinstance(source, Path) else source):
            self._before(source, number)
            yield torch.tensor([number, number + 7] * 40)

    def prepare(self, sources, **options):
        options = {"cache": self.cache, "version": 1, "watch_fn": False, **options}
        return [int(sample[0]) for sample in instep.prepare(sources, self, **options)]

    def built(self):
        """Since the last look."""
        lines = self._log.read_text().split() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return sorted(int(line) if line.isdigit() else Path(line).name for line in lines)

    def files(self, suffix):
        return sorted(self.cache.rglob(f"*.{suffix}"))


def expected(counts):
    return [number for count in counts for number in range(count)]


@pytest.mark.parametrize("backend", ["instep", "gloo", None])
def test_each_source_is_built_once_and_kept(tmp_path, backend):
    builder, sources = Builder(tmp_path), [5, 0, 3, 9, 3, 1]
    for built in ([0, 1, 3, 5, 9], []):
        assert run(builder.prepare, 3, sources, backend=backend) == [expected(sources)] * 3
        assert builder.built() == built
    assert builder.prepare(sources) == expected(sources)
    assert builder.built() == builder.files("part") == []


def test_sources_that_are_objects_of_the_script_are_recognised_by_all(tmp_path):
    def job():
        scan = sys.modules["__main__"].Scan = type("Scan", (), {"__module__": "__main__"})
        return list(instep.prepare([scan()], lambda _: [time.time()], cache=tmp_path, version=1))

    assert run(job, 2) == run(job, 1) * 2


def test_a_subgroup_prepares_alone(tmp_path):
    def job():
        group = dist.new_group([1, 2])
        return dist.get_rank() and Builder(tmp_path).prepare([2, 1], group=group)

    assert run(job, 3, hosts=2) == [0, [0, 1, 0], [0, 1, 0]]


def test_ranks_take_the_next_source_as_they_come_free(tmp_path):
    def before(source, _):
        if source == 1:
            wait_for(tmp_path / "9")
        (tmp_path / str(source)).touch()

    run(Builder(tmp_path, before).prepare, 2, range(1, 10), limit=30)
    assert Builder(tmp_path).built() == list(range(1, 10))


@pytest.mark.parametrize("shared", [True, False])
def test_two_hosts_with_two_ranks_each(tmp_path, shared):
    builder = Builder(tmp_path)

    def job(sources):
        host = "all" if shared else os.environ["INSTEP_HOST"]
        return builder.prepare(sources, cache=builder.cache / host)

    assert run(job, 4, range(8), hosts=2) == [expected(range(8))] * 4
    assert builder.built() == sorted([*range(8)] * (1 if shared else 2))
    builder.files("entry")[0].unlink()
    assert run(job, 4, range(8), hosts=2) == [expected(range(8))] * 4
    assert len(builder.built()) == 1


def test_unshared_caches_that_differ_are_an_error_on_all_ranks(tmp_path):
    def job():
        rank = instep.rank()
        with pytest.raises(ValueError, match="'a' has 1 samples in rank 0's cache, but 2"):
            instep.prepare(["a"], lambda _: range(rank + 1), cache=tmp_path / str(rank), version=1)

    run(job, 2, hosts=2)


def test_added_changed_and_removed_sources_and_a_new_version(tmp_path):
    builder, (a, b, c) = Builder(tmp_path), (tmp_path / name for name in "abc")
    for count, path in enumerate((a, b, c), 1):
        path.write_text(str(count))

    def check(sources, counts, built, version=None):
        assert builder.prepare(sources, version=version or {"x": 1, "y": [2]}) == expected(counts)
        assert builder.built() == built

    check([a, b], [1, 2], ["a", "b"])
    check([c, a], [3, 1], ["c"], {"y": (2,), "x": 1})
    before = a.stat()
    a.write_text("10")
    os.utime(a, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(b, ns=(0, 5))
    check([a, b, c], [10, 2, 3], ["a", "b"])
    check([a, c], [10, 3], ["a", "c"], {"x": 2})
    check([], [], [])


def test_files_are_watched_in_strings_containers_and_folders(tmp_path):
    file = tmp_path / "series" / "slice"
    file.parent.mkdir()
    sources = [str(file), {"image": (file, 3)}, tmp_path, "no file", "", "\0"]
    for text in ("a", "bb"):
        file.write_text(text)
        for _ in range(2):
            dataset = instep.prepare(
                sources,
                lambda _: [(file.stat().st_size, time.time())],
                cache=tmp_path / "c",
                version=1,
            )
        assert [sample[0] for sample in dataset] == [len(text)] * 3 + [1] * 3
    assert len(list(dataset.folder.glob("*.entry"))) == 9


def test_a_builder_that_raises_halfway_is_seen_by_all_and_resumed(tmp_path, hosts):
    def fail(source, number):
        if (source, number) == (4, 2):
            raise KeyError("unreadable scan")

    def job():
        with pytest.raises((KeyError, instep.RemoteError), match="unreadable scan") as caught:
            Builder(tmp_path, fail).prepare(range(8))
        first = instep.once(Builder(tmp_path).built)
        return caught.type, str(caught.value), first, Builder(tmp_path).prepare(range(8))

    results = run(job, 3, hosts=hosts)
    assert [kind for kind, *_ in results].count(KeyError) == 1
    for kind, text, _, samples in results:
        assert kind is KeyError or "in fail" in text
        assert samples == expected(range(8))
    assert sorted(results[0][2] + Builder(tmp_path).built()) == sorted([*range(8), 4])
    assert Builder(tmp_path).files("part") == []


@pytest.mark.parametrize("moment", ["sample", "fsync", "link", "linked"])
def test_a_killed_job_resumes_on_other_ranks(tmp_path, moment):
    def strike(source, number):
        if (source, number) != (4, 2):
            return
        if moment == "sample":
            die()
        real_link = os.link
        call = "fsync" if moment == "fsync" else "link"
        setattr(os, call, lambda *paths: (moment == "linked" and real_link(*paths), die()))

    builder = Builder(tmp_path)
    launch(Builder(tmp_path, strike).prepare, 2, range(8))
    first = builder.built()
    assert len(builder.files("part")) == 1
    assert run(builder.prepare, 3, range(9)) == [expected(range(9))] * 3
    assert sorted(first + builder.built()) == sorted([*range(9)] + [4] * (moment != "linked"))
    assert builder.files("part") == []


def test_an_entry_is_on_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    builder, events = Builder(tmp_path), []
    builder.prepare([1])
    link = os.link
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(Path(f"/proc/self/fd/{fd}").is_dir()))
    monkeypatch.setattr(os, "link", lambda *paths: (events.append("link"), link(*paths)))
    builder.prepare([2])
    assert events == [False, "link", True]


def test_two_jobs_share_the_work_and_the_first_entry_wins(tmp_path):
    def job():
        groups = [dist.new_group([0]), dist.new_group([1])]
        rank, built = instep.rank(), []

        def build(source):
            built.append(source)
            if rank == 0:  # Stuck on its first source until the other job is done.
                (tmp_path / "started").touch()
                wait_for(tmp_path / "done")
            return [(source, rank)] * (rank + 1)

        if rank == 1:
            wait_for(tmp_path / "started")
        dataset = instep.prepare([1, 2, 3], build, cache=tmp_path, version=1, group=groups[rank])
        (tmp_path / "done").touch()
        instep.barrier()
        return built, list(dataset)

    samples = [(source, 1) for source in (1, 1, 2, 2, 3, 3)]
    assert run(job, 2, limit=30) == [([1], samples), ([2, 3, 1], samples)]


def test_a_full_disk_is_an_error_on_all_ranks_and_loses_nothing(tmp_path):
    builder = Builder(tmp_path)

    def job():
        acting_alone(communicator_of(None))  # Its shared memory counts as a file too.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        for large in (4, 90):  # Refused at the last flush, and on the way.
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, unlimited[1]))
            with pytest.raises((OSError, instep.RemoteError), match=r"too large.*entry"):
                builder.prepare([1, large])
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        return builder.prepare([1, 90])

    assert run(job, 2) == [expected([1, 90])] * 2
    assert builder.built() == [1, 4, 90, 90]
    assert builder.files("part") == []


def test_any_damage_is_a_rebuild_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def read():
        return list(instep.prepare(["a"], lambda _: [1, b"xy"], cache=tmp_path, version=1))

    read()
    (entry,) = tmp_path.rglob("*.entry")
    good = entry.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    errors = []
    for bad in [*flipped, *(good[:at] for at in range(0, len(good), 7)), good + b"\0"]:
        entry.write_bytes(bad)
        try:
            assert read() == [1, b"xy"]
        except ValueError as error:
            assert str(entry) in str(error)
            errors.append("newer" if "format version" in str(error) else "damaged")
            if errors[-1] == "newer":
                continue
            assert "source 'a'" in str(error)
            assert read() == [1, b"xy"]
        assert entry.read_bytes() == good
    assert set(errors) == {"newer", "damaged"}


def test_the_dataset_reads_lazily_and_names_what_has_vanished(tmp_path):
    dataset = instep.prepare([2, 0, 3], range, cache=tmp_path, version=1)
    assert (len(dataset), dataset.counts, dataset[-1], dataset[np.int64(2)]) == (5, [2, 0, 3], 2, 0)
    with pytest.raises(IndexError, match="5 prepared samples"):
        dataset[5]
    shutil.rmtree(dataset.folder)
    with pytest.raises(ValueError, match=r"source 3 .* was deleted"):
        dataset[4]
    instep.prepare([3], lambda _: range(1, 4), cache=tmp_path, version=1)
    with pytest.raises(ValueError, match="replaced"):
        dataset[4]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_dataset_works_in_loader_workers(tmp_path, start):
    def job():
        os.chdir(tmp_path)
        dataset = instep.prepare([3, 2], lambda n: list(torch.arange(n)), cache="cache", version=1)
        os.chdir("/")
        loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=start)
        return torch.cat(list(loader)).tolist()

    assert run(job, 1) == [[0, 1, 2, 0, 1]]


Corner = collections.namedtuple("Corner", "x y")
Side = enum.Enum("Side", "LEFT RIGHT")


@dataclasses.dataclass(frozen=True, slots=True)
class Tile:
    corner: Corner
    side: Side


@dataclasses.dataclass
class Note:
    text: str


def test_samples_come_back_as_they_were_without_pickle(tmp_path, monkeypatch):
    numbers = torch.arange(12.0).reshape(3, 4)
    dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    samples = [
        *(numbers.to(dtype) for dtype in dtypes),
        [numbers.t(), numbers[1, 2], torch.empty(1, 0, 2), torch.complex(numbers, numbers).conj()],
        [numbers.numpy().T, np.array(2.5), np.empty((0, 3)), np.float16(1.5), np.str_("")],
        [np.array(["a", "bc"]), np.array([(1, [2, 3])], [("a", ">i4"), ("b", "f8", (2,))])],
        np.array(["2026-01-02"], "datetime64[D]"),
        {"a": (None, True, 2**80, -0.0, float("nan"), "\udc80é"), (1, 2): {3}, 4: frozenset("a")},
        [b"\0a", bytearray(b"b"), 1 + 2j, range(3), slice(1, None), Path("a"), numbers.shape],
        collections.OrderedDict(b=Tile(Corner(1, 2), Side.RIGHT), a=Note("tensor")),
    ]
    dataset = instep.prepare([0], lambda _: samples, cache=tmp_path, version=1)
    for name in ("pickle.loads", "pickle.load", "pickle.Unpickler", "torch.load"):
        monkeypatch.setattr(name, None)
    assert repr(list(dataset)) == repr(samples)
    dataset[1].add_(1)
    assert dataset[1][0, 0] == 0
    assert dataset[6][0].flags.writeable


def test_a_returned_scan_pair_or_mapping_is_one_sample(tmp_path):
    scan = torch.ones(4, 2)
    results = [scan, scan.numpy(), (scan, scan + 1), {"image": scan}, "text", 5]
    results.append(collections.UserDict(ids=collections.defaultdict(list, a=[1])))
    dataset = instep.prepare(range(len(results)), results.__getitem__, cache=tmp_path)
    assert repr(list(dataset)) == repr([*results[:-1], {"ids": {"a": [1]}}])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_written_and_loaded_only_when_allowed(tmp_path):
    def prepare(**options):
        samples = [Touches(tmp_path / "ran")]
        return instep.prepare([0], lambda _: samples, cache=tmp_path, version=1, **options)

    with pytest.raises(TypeError, match=r"Touches.*allow_pickle=True"):
        prepare()
    trusting = prepare(allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle=True"):
        prepare()[0]
    assert not (tmp_path / "ran").exists()
    trusting[0]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"sources": "a.nii"}, TypeError, "not one str"),
        ({"sources": {1, 2}}, TypeError, "sorted"),
        ({"fn": 3}, TypeError, "callable"),
        ({"fn": lambda _: torch.eye(2).unbind()}, TypeError, "one sample or many"),
        ({"fn": lambda _: None}, TypeError, "or yield samples"),
        ({"version": object()}, TypeError, "JSON"),
        ({"cache": None}, TypeError, "folder's path"),
        ({"cache": __file__}, FileExistsError, "test_prepare.py"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, error, text):
    with pytest.raises(error, match=text):
        instep.prepare(
            **{"sources": [1], "fn": range, "cache": tmp_path, "version": 1, **arguments}
        )


@pytest.mark.parametrize("term", ["sources", "version"])
def test_calls_that_differ_are_a_mismatch(tmp_path, term):
    def job():
        differing = {term: [1, 2] if instep.rank() else [2, 1]}
        instep.prepare(**{"sources": [1], "version": 1, **differing}, fn=range, cache=tmp_path)

    for outcome in launch(job, 2):
        assert isinstance(outcome.error, instep.MismatchError)


LIGHTNING = """
import json, lightning, torch, instep

def build(source):
    with open("built", "a") as log:
        log.write(str(source))
    return [torch.tensor([float(source)])] * 2

class Tiles(torch.utils.data.Dataset):
    def __init__(self):
        self.tiles = instep.prepare([1, 2, 3], build, cache="cache", version=1)
    def __len__(self):
        return len(self.tiles)
    def __getitem__(self, index):
        return self.tiles[index]

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch):
        return (self.weight * batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

loader, model = torch.utils.data.DataLoader(Tiles(), batch_size=3), Model()
lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True).fit(model, loader)
weights = instep.all_gather(round(model.weight.item(), 5))
if instep.rank() == 0:
    print(json.dumps(weights))
"""


@pytest.mark.slow
def test_prepare_in_a_constructor_then_lightning_with_two_devices(tmp_path):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("needs Lightning")
    (tmp_path / "train.py").write_text(LIGHTNING)
    env = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    output = command(sys.executable, "train.py", cwd=tmp_path, env=env).stdout
    assert output.splitlines()[-1] == "[-2.0, -2.0]"
    assert (tmp_path / "built").read_text() == "123"
