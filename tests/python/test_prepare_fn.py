"""Which changes of fn make prepare build anew, and which do not."""

import ast
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep
from harness import command, expect, launch, run
from instep._cache import code
from instep._cache.fingerprint import fingerprint_of

SCRIPT = """
import argparse, dataclasses, enum, functools, logging, os, threading
import numpy as np, torch

SPACING, UNUSED = 1.5, 1
CONFIG = {"clip": [0, 9], "rate": 0.1}
NAMES = {"liver", "spleen", "lung"}
args = argparse.Namespace(size=4, epochs=2, gpu=0)
device, rank, pid = torch.device("cuda", 0), 0, os.getpid()
log, lock, noise, calls = logging.getLogger("a"), threading.Lock(), np.random.default_rng(), []
table = np.arange(5)
torch.manual_seed(0)

class Side(enum.Enum):
    LEFT = 1

@dataclasses.dataclass
class Options:
    pad: int = 2
    workers: int = 8

    def padded(self, x):
        return x + self.pad

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))

    def forward(self, x):
        return self.layers(x).relu()

@functools.lru_cache
def cached(x):
    return x - 3

@torch.no_grad()
def helper(x, scale=2):
    "Scales."
    result = [x * scale for _ in NAMES]  # A comment.
    return result, f"{x:>{scale}} mm", cached(x)

def unused():
    return 1

def cut(x, given):
    return x[: given.size]

first, second = (lambda x: x + 10), (lambda x: x + 20)
model, options = Net(), Options()

def read(source, factor):
    import neighbour
    with lock:
        calls.append(source)
    log.info("%s %s %s", rank, pid, noise.random())
    model.to(device).to(args.gpu)
    yield helper(source * SPACING * factor), CONFIG["clip"], cut(table, args), first(Side.LEFT)
    yield options.padded(source), neighbour.used()

fn = functools.partial(read, factor=7)
"""
NEIGHBOUR = "def used():\n    return 'old'\n\ndef other():\n    return 'idle'\n"

EDITS = {
    "SPACING": ("1.5, 1", "2.0, 1"),
    "CONFIG['clip']": ("[0, 9]", "[0, 8]"),
    "pid": ("os.getpid()", "17"),
    "NAMES": ('"lung"', '"heart"'),
    "args.size": ("size=4", "size=5"),
    "table": ("arange(5)", "arange(6)"),
    "Side.LEFT": ("LEFT = 1", "LEFT = 2"),
    "options.pad": ("Options()", "Options(3)"),
    "the code of Options.padded": ("x + self.pad", "x - self.pad"),
    "the code of Net.forward": ("relu()", "tanh()"),
    "model.layers.0.bias": ("manual_seed(0)", "manual_seed(1)"),
    "model.layers.1.eps": ("\nfn =", "\nmodel.layers[1].eps = 0.1\nfn ="),
    "model.layers.1.running_mean": ("\nfn =", "\nmodel.layers[1].running_mean += 1\nfn ="),
    "model.training": ("Net(), ", "Net().eval(), "),
    "the code of cached": ("x - 3", "x - 4"),
    "scale": ("scale=2", "scale=3"),
    "the code of helper": (" mm", " cm"),
    "the code of <lambda>": ("x + 10", "x + 11"),
    "the code of read": ("source * SPACING", "source / SPACING"),
    "factor": ("factor=7", "factor=8"),
    "the code of used": ("'old'", "'new'"),
}
HARMLESS = [
    ("# A comment.", "# Another.\n\n"),
    ('"Scales."', '"Multiplies."'),
    ("\nSPACING", "\n\n\nSPACING"),
    ("helper(x, scale=2)", "helper(\n    x: float,\n    scale: int = 2,\n) -> tuple"),
    ("result", "scaled"),
    ("1.5, 1", "1.5, 2"),
    ('"rate": 0.1', '"rate": 0.2'),
    ("epochs=2", "epochs=3"),
    ("gpu=0", "gpu=3"),
    ('"cuda", 0', '"cuda", 1'),
    ("workers: int = 8", "workers: int = 2"),
    ("return 1", "return 2"),
    ("x + 20", "x + 21"),
    ("default_rng(), []", "default_rng(), [1]"),
    ('"liver", "spleen"', '"spleen", "liver"'),
    ("'idle'", "'busy'"),
]


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Loads the script with one replacement, each time from another folder."""
    numbers = itertools.count()

    def load(old="", new=""):
        assert old in SCRIPT + NEIGHBOUR
        (folder := tmp_path / str(next(numbers))).mkdir()
        (folder / "neighbour.py").write_text(NEIGHBOUR.replace(old, new))
        (path := folder / "script.py").write_text(SCRIPT.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("neighbour", None)
        spec = importlib.util.spec_from_file_location("script", path)
        monkeypatch.setitem(sys.modules, "script", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    yield load
    sys.modules.pop("neighbour", None)


def test_a_real_edit_is_named_and_a_harmless_one_changes_nothing(edited):
    before = fingerprint_of(edited().fn)
    for name, edit in EDITS.items():
        after = fingerprint_of(edited(*edit).fn)
        assert after.digest != before.digest, name
        assert next(x for x in after.parts if after.parts[x] != before.parts.get(x)).startswith(
            name
        )
    for edit in HARMLESS:
        assert fingerprint_of(edited(*edit).fn) == before, edit


def test_the_code_that_runs_counts_and_not_a_file_that_was_saved_since(edited):
    expected, module = fingerprint_of(edited("x - 3", "x - 40").fn), edited()
    before = fingerprint_of(module.fn)
    Path(module.__file__).write_text("# A new first line.\n" + SCRIPT)
    assert fingerprint_of(module.fn) == before
    Path(module.__file__).write_text(SCRIPT.replace("x - 3", "x - 40"))
    assert fingerprint_of(module.fn).digest != expected.digest


def test_code_without_a_file_counts_by_its_bytecode():
    def digest(text, **variables):
        return fingerprint_of(eval(text, variables)).digest

    assert digest("lambda x: x * n", n=1) == digest("\n\nlambda x: (x\n * n)", n=1)
    assert digest("lambda x: x * n", n=1) != digest("lambda x: x * n", n=2)
    assert digest("lambda x: x * n", n=1) != digest("lambda x: x + n", n=1)


def test_other_pythons_read_code_alike(tmp_path):
    names = [f"python3.{minor}" for minor in range(10, 16) if minor != sys.version_info.minor]
    starts = lambda path: not subprocess.run([path, "-V"], capture_output=True).returncode  # noqa: E731
    if not (others := list(filter(starts, filter(None, map(shutil.which, names))))):
        pytest.skip("needs another version of Python")
    (tmp_path / "script.py").write_text(SCRIPT + Path(code.__file__).read_text())
    program = """
import runpy, sys
own = runpy.run_path(sys.argv[1])
module = compile(open(sys.argv[2]).read(), sys.argv[2], "exec", dont_inherit=True)
functions = (x for x in own["_nested"](module) if x.co_flags & 1)
named = [x for x in functions if x.co_name[0] not in "<_" or x.co_name[1] not in "lsdg_"]
print(sorted(repr(own["code_of"](each, {})) for each in named))
"""
    arguments = "-I", "-c", program, code.__file__, tmp_path / "script.py"
    expected = ast.literal_eval(command(sys.executable, *arguments).stdout)
    assert len(expected) > 15 and not any("uses=None" in each for each in expected)
    for python in others:
        assert ast.literal_eval(command(python, *arguments).stdout) == expected, python


LIBRARIES = """
import os, sys, tokenizers, torch, transformers
from monai import transforms as t
from instep._cache.fingerprint import fingerprint_of

def compose(spacing=2.0, chance=0.5, change=lambda x: x + 1):
    return t.Compose([
        t.EnsureTyped("a"), t.Orientationd("a", "RAS", labels=None), t.Spacingd("a", spacing),
        t.NormalizeIntensityd("a"), t.CropForegroundd("a", "a"), t.Lambdad("a", change),
        t.RandFlipd("a", chance), t.RandAffined("a", (6, 6, 6), 1, 0.1), t.RandZoomd("a", 1),
        t.OneOf([t.RandRotate90d("a", 1), t.RandShiftIntensityd("a", 1)]),
        t.RandGaussianNoised("a", 1), t.RandCropByPosNegLabeld("a", "a", 2),
    ])

def tokenizer(words="a b c", **options):
    vocabulary = {word: at for at, word in enumerate(["?", "_", *words.split()])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    options.update(tokenizer_object=backend, unk_token="?", pad_token="_")
    made = transformers.PreTrainedTokenizerFast(**options)
    made.save_pretrained(folder := os.path.join(sys.argv[1], str(len(os.listdir(sys.argv[1])))))
    return transformers.AutoTokenizer.from_pretrained(folder)

same = [compose(), tokenizer(), t.Compose([t.LoadImaged("image"), t.SaveImaged("image")])]
if sys.argv[2] == "used":
    same[0]({"a": torch.rand(1, 12, 12, 12)})
    same[1](["a", "b"], padding=True, truncation=True, max_length=4)
edited = [compose(1.0), compose(chance=0.4), compose(change=lambda x: x + 2)]
edited += [tokenizer("a b d"), tokenizer(padding_side="left"), tokenizer(model_max_length=9)]
print([fingerprint_of(each) for each in same + edited])
"""


@pytest.mark.slow
def test_a_compose_and_a_tokenizer_are_alike_in_all_processes_until_edited(tmp_path):
    if not all(map(importlib.util.find_spec, ["monai", "transformers"])):
        pytest.skip("needs MONAI and transformers")
    (script := tmp_path / "script.py").write_text(LIBRARIES)

    def fingerprints(seed, state):
        printed = command(sys.executable, script, tmp_path, state, env={"PYTHONHASHSEED": seed})
        return eval(printed.stdout, {"Fingerprint": dict})

    fresh, used = fingerprints("1", "fresh"), fingerprints("2", "used")
    for one, other in zip(fresh, used, strict=True):
        assert [
            name for name, each in one["parts"].items() if other["parts"].get(name) != each
        ] == []
        assert one == other
    assert len({each["digest"] for each in fresh}) == len(fresh)


def scaled(factor):
    return lambda source: [(source * factor, os.urandom(8))]


def test_each_fn_keeps_its_entries_and_one_line_says_what_changed(tmp_path, capsys):
    def prepare(fn, **options):
        return list(instep.prepare([1, 2], fn, cache=tmp_path, **options))

    first, second = prepare(scaled(1)), prepare(scaled(10))
    assert [value for value, _ in first + second] == [1, 2, 10, 20]
    assert capsys.readouterr().err == (
        "instep.prepare: building 2 sources again, since factor changed\n"
    )
    assert prepare(scaled(1)) == first and prepare(scaled(10)) == second
    assert prepare(scaled(7), watch_fn=False) == second
    assert prepare(scaled(1)) == first and prepare(scaled(8), watch_fn=False) == second
    assert capsys.readouterr().err == ""


def test_entries_of_an_earlier_release_are_those_of_the_first_fn(tmp_path):
    old = instep.prepare([1], scaled(1), cache=tmp_path, version=1)
    for record in old.folder.glob("*.json"):
        record.unlink()
    assert list(instep.prepare([1], scaled(2), cache=tmp_path, version=1)) == list(old)
    assert instep.prepare([1], scaled(3), cache=tmp_path, version=1)[0][0] == 3


def test_what_fn_changes_as_it_runs_is_no_edit(tmp_path):
    memo, state = {}, types.SimpleNamespace(model=None, factor=1)

    def fn(source):
        state.model = state.model or nn.Linear(1, 1)
        return [memo.setdefault(source, len(memo)) * state.factor, os.urandom(8)]

    first = list(instep.prepare([5, 6], fn, cache=tmp_path))
    assert list(instep.prepare([5, 6], fn, cache=tmp_path)) == first
    state.factor = 3
    assert instep.prepare([5, 6], fn, cache=tmp_path)[2] == 3


def test_each_rank_predicts_its_own_scans_with_the_bits_of_one_process(tmp_path):
    def job(cache):
        torch.manual_seed(0)
        rank, model = instep.rank(), nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.BatchNorm1d(2))
        model = DistributedDataParallel(model).eval()
        model.module[1].running_mean += rank

        def segment(length):
            assert instep.all_gather(instep.rank()) == [rank]
            scan = torch.rand(1, length)
            ((_, scores),) = instep.predict_windows(model, [scan], size=8)
            return scores, model(scan[None]).detach()

        found = instep.prepare(range(9, 16), segment, cache=tmp_path / cache)
        return list(found), found.folder.joinpath("fn.json").read_text()

    ((expected, record),) = run(job, 1, "alone")
    for found, its_record in run(job, 3, "three"):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert its_record == record


def test_torchs_collectives_and_sharded_or_differing_weights_are_refused(tmp_path):
    def job():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        with pytest.raises((ValueError, instep.RemoteError), match="makes a collective call at"):
            instep.prepare([1, 2], lambda _: dist.all_reduce(torch.ones(1)), cache=tmp_path)
        torch.manual_seed(instep.rank())
        sharded = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match="FSDP has sharded sharded"):
            instep.prepare([1], lambda _: sharded(torch.ones(2)), cache=tmp_path)
        instep.prepare([1], nn.Linear(2, 2), cache=tmp_path)

    expect(launch(job, 2), instep.MismatchError, None, "fn.weight")
