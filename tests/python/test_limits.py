"""What is past a limit is refused by name, when it is read and before it is written."""

import http.server
import io
import json
import os
import pickle
import random
import sys
import threading
import tracemalloc
import zipfile

import numpy
import pytest
import torch

import instep
from harness import command
from instep._cache import entries
from instep._support import limits
from instep.active._labelling.label_studio_api import Api
from instep.active._labelling.page.editor import Editor
from instep.active._labelling.sheet_folder import Folder


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"in": value}
    return value


def lower(patch, name, size):
    patch.setattr(limits, name, getattr(limits, name)._replace(size=size))


def label(folder, answers, **options):
    options.update(budget=len(answers), per_round=len(answers), strategy="random")
    loop = instep.active.Loop(
        range(len(answers)), journal=folder, oracle=lambda _: answers, **options
    )
    list(loop)
    return folder / "journal.jsonl"


def federate(folder, rounds, state=None, strategy=None):
    def train(model, client):
        client.state["kept"] = state
        return 1

    options = {"clients": 1, "strategy": strategy, "checkpoint": folder}
    run = instep.federated.rounds(torch.nn.Linear(2, 1), train, rounds=rounds, **options)
    return [each.number for each in run]


def test_the_depths_of_json_ignore_strings_across_chunks():
    chooser = random.Random(0)
    for _ in range(20):
        text = "".join(chooser.choices('\\"[]{}x', k=chooser.randrange(100_000)))
        data = json.dumps([{text: [text]}, text]).encode()
        assert list(limits.json_depths(data)) == [1, 2, 3, 2, 1, 0]
        assert 0 not in limits.json_depths(data[: chooser.randrange(len(data))])


def test_lines_of_any_length_and_ending_come_back_whole(tmp_path):
    sizes = [0, 5, limits.MIB - 2, limits.MIB - 1, limits.MIB, 2 * limits.MIB + 1]
    lines = [b"\x85" * size + end for size in sizes for end in (b"\n", b"\r")] + [b"x" * limits.MIB]
    (path := tmp_path / "lines").write_bytes(b"a\r\n" + b"".join(lines))
    with path.open("rb") as file:
        assert list(limits.JOURNAL_LINE.lines(file, path)) == [b"a\r\n", *lines]


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    "bad",
    [
        lambda: nested(limits.DEPTH + 1),
        lambda: nested(5000),
        lambda: torch.zeros(10**12, 0),
        lambda: numpy.zeros((10**12, 0)),
    ],
)
def test_a_label_past_a_limit_costs_no_other(tmp_path, bad, task):
    with pytest.raises(ValueError, match=r"label of sample 1 .* the limit of"):
        label(tmp_path, {0: nested(limits.DEPTH), 1: bad(), 2: 2}, task=task)
    assert instep.active.read_labels(tmp_path) == {0: nested(limits.DEPTH), 2: 2}


@pytest.mark.parametrize("bad", ["x" * 2000, 10**limits.DIGITS], ids=["text", "integer"])
def test_a_long_label_costs_no_other(tmp_path, monkeypatch, bad):
    lower(monkeypatch, "JOURNAL_LINE", limits.KIB)
    with pytest.raises(ValueError, match=r"label of sample 0 .* the limit of"):
        label(tmp_path, {0: bad, 1: 1})
    assert instep.active.read_labels(tmp_path) == {1: 1}


@pytest.mark.parametrize(
    "text",
    ["[" * 10**5, "9" * 5000, '{"array": ["a", "b"], "dtype": "<U500000000", "shape": [2]}'],
    ids=["deep", "integer", "dtype"],
)
def test_a_journal_past_a_limit_is_refused_and_left(tmp_path, text):
    path = label(tmp_path, {0: 0})
    path.write_text(whole := f'{path.read_text()}{{"id": 0, "label": {text}}}\n')
    with pytest.raises(ValueError, match=r"line 4 of .*journal.jsonl.* limit"):
        label(tmp_path, {0: 0})
    assert path.read_text() == whole


def test_a_deeper_label_that_is_already_stored_still_opens(tmp_path):
    with label(tmp_path, {0: 0}).open("a") as file:
        file.write('{"id": 0, "label": ' + '{"dict": [["in", ' * 150 + "1" + "]]}" * 150 + "}\n")
    assert instep.active.read_labels(tmp_path) == {0: nested(150)}


@pytest.mark.parametrize("filling", [b'\\"', b'"{",', b'"",'])
def test_a_cut_line_takes_little_more_memory_than_its_size(tmp_path, filling):
    with label(tmp_path, {0: 7}).open("ab") as file:
        size = file.write(b'{"id": 0, "label": ' + filling * (6_000_000 // len(filling)))
    tracemalloc.start()
    try:
        assert instep.active.read_labels(tmp_path) == {0: 7}
        assert tracemalloc.get_traced_memory()[1] < 2 * size
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_refusals_name_file_and_limit_under_a_limit_of_memory(tmp_path):
    folders = [tmp_path / name for name in ("endless", "large", "lists")]
    endless, large, lists = (label(folder, {0: 0}) for folder in folders)
    os.truncate(endless, 8 * limits.GIB)
    os.truncate(large, 300 * limits.MIB)
    with lists.open("ab") as file:
        file.write(b'{"id": 0, "label": [' + b"[]," * 4_000_000 + b"1]}\n")
    program = """if True:
        import instep, resource, sys
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
        for folder in sys.argv[1:]:
            try:
                instep.active.read_labels(folder)
            except ValueError as error:
                print(error)
    """
    said = command(sys.executable, "-c", program, *folders).stdout.splitlines()
    causes = ["is larger", "needs more memory", "needs more memory"]
    for line, path, cause in zip(said, (endless, large, lists), causes, strict=True):
        assert f"line 4 of {path} {cause}" in line and "limit of 1 GiB" in line


@pytest.mark.parametrize("name", [".sheet-001.json", ".sheet-001.answers"])
@pytest.mark.parametrize("size", [10**5, limits.GIB])
def test_the_files_beside_a_sheet_have_limits(tmp_path, name, size):
    folder = Folder(tmp_path)
    instep.active.CsvOracle(tmp_path)([1])
    (tmp_path / name).write_bytes(b"[" * (10**5 - 1) + b"\n")
    os.truncate(tmp_path / name, size)
    with pytest.raises(ValueError, match=f"{name} is .* the limit of"):
        Editor(folder, 1, folder.record(1)).state()


@pytest.mark.parametrize(
    ("body", "length"), [(b"[" * 5000, 5000), (b"", 2**40), (b" " * 10**5, None)], ids=range(3)
)
def test_a_reply_of_label_studio_has_limits(monkeypatch, body, length):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            promise = b"Content-Length: %d\r\n" % length if length else b""
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + promise + b"\r\n" + body)

    lower(monkeypatch, "REPLY", 64 * limits.KIB)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ValueError, match=r"a reply of http://127.* the limit of"):
            Api(f"http://127.0.0.1:{server.server_port}", "token").call("GET", "tasks")


@pytest.mark.parametrize(
    "bad",
    [
        lambda: nested(limits.DEPTH + 1),
        lambda: 10**limits.DIGITS,
        lambda: torch.zeros(1).expand(10**12),
        lambda: numpy.broadcast_to(0, 10**12),
    ],
)
def test_a_sample_past_a_limit_costs_no_finished_source(tmp_path, bad):
    def build(source):
        return [bad() if source else nested(limits.DEPTH)]

    with pytest.raises(ValueError, match=r"a sample of the source 1 .* the limit of"):
        instep.prepare([0, 1], build, cache=tmp_path, version=1)
    kept = instep.prepare([0], pytest.fail, cache=tmp_path, version=1, watch_fn=False)
    assert list(kept) == [nested(100)]


@pytest.mark.parametrize(
    "text",
    [
        b"[" * 5000,
        b'["tensor","torch.uint8",[1000000000000],[0,16]]',
        b'["array","<f8",[1000000000000],[0,0]]',
        b'["list",["bytes",[0,16]],["bytes",[0,16]]]',
    ],
    ids=["deep", "tensor", "array", "overlap"],
)
def test_a_sample_that_promises_more_than_it_has_is_refused(tmp_path, text):
    instep.prepare([0], lambda _: [0], cache=tmp_path, version=1)
    (path,) = tmp_path.rglob("*.entry")
    with path.open("wb") as file:
        writer = entries.Writer(file, path.stem)
        writer.add([len(text).to_bytes(8, "little"), text, bytes(-(len(text) + 8) % 16 + 16)])
        writer.finish()
    with pytest.raises(ValueError, match=f"cannot read sample 0 .*{path.name}"):
        instep.prepare([0], pytest.fail, cache=tmp_path, version=1, watch_fn=False)[0]


def test_a_prepared_dataset_pickles_by_its_public_name_and_with_a_version(tmp_path):
    dataset = instep.prepare([1, 2], lambda source: [source], cache=tmp_path, version=1)
    stream = pickle.dumps(dataset, protocol=2)
    assert b"cinstep\nPrepared\n" in stream and b"instep." not in stream
    assert list(pickle.loads(stream)) == [1, 2]
    other = object.__new__(instep.Prepared)
    other.__setstate__(vars(dataset))  # As it was pickled before it had a version.
    assert list(other) == [1, 2]
    with pytest.raises(ValueError, match="format version 2"):
        other.__setstate__(dataset.__getstate__() | {"version": 2})


@pytest.mark.parametrize("key", ["legs", "generator", "order"])
def test_a_loader_state_with_a_huge_tensor_is_refused(key):
    loader = instep.Loader(range(9), global_batch_size=3)
    huge = torch.zeros(1, dtype=torch.uint8).expand(10**12)
    with pytest.raises(ValueError, match=r"Loader state .*(limit of 16 MiB|pairs)"):
        loader.load_state_dict(loader.state_dict() | {key: huge})


@pytest.mark.parametrize("owner", ["client", "strategy"])
@pytest.mark.parametrize("bad", [nested(limits.DEPTH), "x" * 10**5], ids=["deep", "long"])
def test_a_state_past_a_limit_leaves_the_last_checkpoint(tmp_path, monkeypatch, owner, bad):
    class Keeping(instep.federated.FedAvg):
        kept = None

        def collect(self, reports, clients):
            self.state["kept"] = self.kept or clients

    lower(monkeypatch, "PICKLE", 64 * limits.KIB)
    federate(tmp_path, 1, strategy=Keeping())
    Keeping.kept = bad if owner == "strategy" else None
    with pytest.raises(ValueError, match="the limit of"):
        federate(tmp_path, 2, bad if owner == "client" else None, Keeping())
    Keeping.kept = None
    assert federate(tmp_path, 2, strategy=(last := Keeping())) == [1]
    assert last.state == {"kept": 1}


def test_a_checkpoint_that_unpacks_to_more_than_its_size_is_refused(tmp_path):
    federate(tmp_path, 1)
    with (
        zipfile.ZipFile(io.BytesIO((path := tmp_path / "rounds.pt").read_bytes())) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name) + bytes(10**6 * name.endswith(".pkl")))
    with pytest.raises(ValueError, match=r"rounds\.pt is compressed .* limit"):
        federate(tmp_path, 2)
