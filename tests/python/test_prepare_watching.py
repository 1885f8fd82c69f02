"""Which changes of files make prepare build a source again."""

import collections
import hashlib
import json
import os
import shutil
import time
import types
from pathlib import Path

import numpy as np
import pytest

import instep
from instep._cache.sources import EntryNames, Source

Case = collections.namedtuple("Case", "series")


class Slotted:
    __slots__ = ("series",)

    def __init__(self, series):
        self.series = series


WRAPPERS = {
    "bare": lambda path: path,
    "dict": lambda path: {"image": [("t1", str(path))], "label": 1},
    "key": lambda path: {str(path): 1},
    "named_tuple": Case,
    "bytes": lambda path: [os.fsencode(path)],
    "object": lambda path: types.SimpleNamespace(inner=collections.defaultdict(list, a=[path])),
    "slots": Slotted,
    "array": lambda path: np.array([str(path)]),
}


def builds(source, cache):
    """Whether prepare calls fn."""
    calls = []
    instep.prepare([source], lambda _: [calls.append(1)], cache=cache, version=1)
    return bool(calls)


@pytest.fixture
def series(tmp_path):
    (tmp_path / "series" / "deep").mkdir(parents=True)
    (tmp_path / "series" / "deep" / "1.dcm").write_text("first")
    return tmp_path / "series"


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_any_change_below_a_named_folder_is_noticed(tmp_path, series, wrap):
    (linked := tmp_path / "elsewhere").mkdir()
    (linked / "loop").symlink_to(series)
    for change in (
        lambda: None,
        lambda: (series / "deep" / "1.dcm").write_text("corrected"),
        lambda: (series / "2.dcm").touch(),
        lambda: (series / "2.dcm").rename(series / "3.dcm"),
        lambda: (series / "empty").mkdir(),
        lambda: (series / "link").symlink_to(linked),
        lambda: (linked / "4.dcm").touch(),
        lambda: (series / "3.dcm").unlink(),
    ):
        time.sleep(0.02)  # File times may tick as slowly as 100 times a second.
        change()
        assert builds(wrap(series), series / "cache")
        assert not builds(wrap(series), series / "cache")


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_named_file_is_watched(tmp_path, wrap):
    for text in ("a", "bb"):
        (tmp_path / "scan").write_text(text)
        assert [builds(wrap(tmp_path / "scan"), tmp_path / "c") for _ in "12"] == [True, False]


def test_field_names_separators_and_the_cache_are_not_watched(series, monkeypatch):
    monkeypatch.chdir(series)
    source = {"deep": 1, "separator": ".", "out": "cache"}
    assert builds(source, "cache")
    Path("deep/2.dcm").touch()
    assert not builds(source, "cache")


@pytest.mark.parametrize("change", ["none", "copied with an old time", "removed"])
def test_an_entry_of_format_version_1_holds_until_its_folder_changes(tmp_path, series, change):
    def first_name(_, source: Source):
        text = json.dumps([source.identity, [None, None]])
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    (tmp_path / "older").write_text("another export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EntryNames, "of", first_name)
        assert builds({"image": series}, tmp_path / "c")
    (entry,) = tmp_path.rglob("*.entry")
    data = entry.read_bytes()
    entry.write_bytes(data[:8] + b"\1" + data[9 : data.rindex(b"[]")])
    time.sleep(0.02)
    if change == "removed":
        (series / "deep" / "1.dcm").unlink()
    elif change != "none":
        shutil.copy2(tmp_path / "older", series / "deep" / "1.dcm")
    assert builds({"image": series}, tmp_path / "c") == (change != "none")
