"""The files that prepare's fn opens, who may read its entries, and `instep cache`."""

import functools
import gc
import os
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import instep
from harness import run
from instep.__main__ import main


def built_by(fn, sources, cache):
    calls = []

    def counted(source):
        calls.append(source)
        return [fn(source)]

    dataset = instep.prepare(sources, counted, cache=cache)
    return calls, list(dataset)


def in_a_thread(path):
    with ThreadPoolExecutor() as pool:
        return pool.submit(path.read_text).result()


READERS = {
    "pathlib": Path.read_text,
    "relative": lambda path: Path(path.name).read_text(),
    "numpy": lambda path: np.memmap(path).tobytes().decode(),
    "thread": in_a_thread,
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_file_that_fn_opens_is_watched_by_its_content(tmp_path, reader, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(number):
        try:
            return reader(tmp_path / f"mask{number}")
        except FileNotFoundError:
            return "none"

    (tmp_path / "mask0").write_text("kept")
    assert built_by(read, [0, 1], "cache") == ([0, 1], ["kept", "none"])
    steps = [("new", [1]), ("new", []), ("old", [1]), ("longer", [1]), ("old", [])]
    for time, (text, built) in enumerate(steps):
        (tmp_path / "mask1").write_text(text)
        os.utime(tmp_path / "mask1", (time, time))
        assert built_by(read, [0, 1], "cache") == (built, ["kept", text])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 and all(line.endswith("mask1 changed") for line in lines)


def test_what_fn_writes_and_the_systems_files_are_not_watched(tmp_path):
    def fn(number):
        with (tmp_path / "log").open("a") as log, tempfile.TemporaryDirectory() as folder:
            log.write(Path("/proc/self/stat").read_text())
            Path(folder, "scratch").write_text("a")
            return Path(folder, "scratch").read_text() + (tmp_path / "log").read_text()[:0]

    assert [built_by(fn, [0, 1], tmp_path)[0] for _ in "12"] == [[0, 1], []]


@functools.cache
def cached_text(path):
    return path.read_text()


ATLAS = None


def global_text(path):
    global ATLAS
    if ATLAS is None:
        ATLAS = path.read_text()
    return ATLAS


@pytest.mark.parametrize("read", [cached_text, global_text])
def test_a_file_that_is_read_once_counts_for_all_sources(tmp_path, read):
    for text in ("first", "second"):
        (tmp_path / "atlas").write_text(text)
        job = functools.partial(built_by, lambda _: read(tmp_path / "atlas"), [0, 1], tmp_path)
        assert run(job, 1) == [([0, 1], [text] * 2)]


@pytest.fixture
def public():
    """Unlike pytest's own folders."""
    mask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(mask)


@pytest.mark.parametrize("locked", ["series/scan", "series", "mask"])
@pytest.mark.parametrize(("bits", "expected"), [(0o55, 0o644), (0o50, 0o640), (0, 0o600)])
def test_an_entry_is_no_more_readable_than_its_files(public, locked, bits, expected):
    def modes(suffix):
        return [stat.S_IMODE(path.stat().st_mode) for path in public.rglob(f"*.{suffix}")]

    def fn(_):
        yield (public / "mask").read_text(), modes("part")

    (public / "series").mkdir()
    for name in ("series/scan", "mask"):
        (public / name).write_text(name)
    (public / locked).chmod(0o700 | bits)
    sources = [{"image": public / "series"}]
    assert instep.prepare(sources, fn, cache=public / "cache")[0][1] == [0o600]
    assert modes("entry") == [expected]
    (entry,) = public.rglob("*.entry")
    entry.chmod(0o644)  # As an earlier release left it.
    instep.prepare(sources, fn, cache=public / "cache")
    assert modes("entry") == [expected]


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_another_group_is_not_let_in_and_another_user_builds_their_own(public):
    def prepare(user):
        if user:
            os.setgroups([4321])
            os.setgid(user)
            os.setuid(user)
        os.umask(0)
        return instep.prepare([public / "scan"], lambda _: os.getuid(), cache=public / "c")[0]

    (public / "scan").touch(0o640)
    os.chown(public / "scan", 0, 4321)
    assert [run(prepare, 1, user)[0] for user in (0, 1234, 1234, 0)] == [0, 1234, 1234, 0]
    assert [stat.S_IMODE(path.stat().st_mode) for path in public.rglob("*.entry")] == [0o600] * 2


def test_the_command_lists_versions_and_removes_only_unused_ones(tmp_path, capsys, monkeypatch):
    def cache(*words):
        monkeypatch.setattr(sys, "argv", ["instep", "cache", *map(str, words)])
        return main(), "".join(capsys.readouterr())

    def prepare(version):
        return instep.prepare([1, 2], lambda _: bytes(1 << 20), cache=tmp_path, version=version)

    assert cache(tmp_path) == (1, f"instep cache: {tmp_path} holds no cache of instep.prepare()\n")
    (foreign := tmp_path / ("a" * 32)).mkdir()
    earlier, unused, used = prepare("earlier").folder, prepare({"mm": 1}).folder, prepare(2)
    (earlier / "version.json").unlink()
    gc.collect()
    rows = {line.split()[0]: " ".join(line.split()) for line in cache(tmp_path)[1].splitlines()}
    assert '{"mm": 1} 2 2.0 MiB' in rows[unused.name[:8]]
    uses = [rows[each.name[:8]].split()[-1] for each in (earlier, unused, used.folder)]
    assert uses == ["unknown", "no", "yes"]
    assert cache(tmp_path, "--remove", "xyz")[0] == 1
    assert cache(tmp_path, "--remove", used.folder.name[:8])[0] == 1
    assert cache(tmp_path, "--remove")[0] == 0
    assert set(tmp_path.iterdir()) == {foreign, earlier, used.folder}
    assert cache(tmp_path, "--remove", earlier.name[:8])[0] == 0
    assert set(tmp_path.iterdir()) == {foreign, used.folder} and len(used[1]) == 1 << 20
