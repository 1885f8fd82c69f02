"""Building the torch adapter on the user's machine."""

import contextlib
import os
import sys

import pytest
import torch

import instep
from harness import command, launch, run
from instep._support import files
from instep._torch import adapter, toolchain


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def slow_compiler(tmp_path):
    """Takes two seconds to copy the adapter that the real compiler built, and logs each run."""
    script = tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\necho run >> {tmp_path}/runs\nsleep 2\nwhile [ "$1" != -o ]; do shift; done\n'
        f'cp {adapter.build()} "$2"\n'
    )
    script.chmod(0o755)
    return script


def test_ranks_compile_once_and_no_timeout_runs_meanwhile(slow_compiler, tmp_path, hosts):
    def job():
        instep.init(timeout=1.5)
        return instep.combine(1)

    env = {"CXX": str(slow_compiler), "INSTEP_CACHE_DIR": str(tmp_path / "cache")}
    assert run(job, 3, backend=None, hosts=hosts, env=env) == [3] * 3
    assert (tmp_path / "runs").read_text() == "run\n"


def test_another_torch_gets_another_adapter(slow_compiler, cache, monkeypatch):
    monkeypatch.setenv("CXX", str(slow_compiler))
    first = adapter.build()
    monkeypatch.setattr(torch.__config__, "show", lambda: "Build settings: other")
    assert adapter.build() != first
    assert len(list(cache.glob("*.so"))) == 2


def test_a_damaged_adapter_is_rebuilt_or_named_and_never_loaded(slow_compiler, tmp_path):
    whole = adapter.build()
    cut = tmp_path / whole.name
    cut.write_bytes(whole.read_bytes()[:100_000])
    env = {"INSTEP_CACHE_DIR": str(tmp_path)}
    (outcome,) = launch(instep.init, 1, backend=None, env={**env, "CXX": "false"})
    assert f"{cut} is damaged" in str(outcome.error)
    assert run(instep.combine, 2, 1, env={**env, "CXX": str(slow_compiler)}) == [2, 2]


@pytest.fixture(scope="module")
def unloadable(tmp_path_factory):
    """A library that needs one which is not there, as a newer compiler's may."""
    library = tmp_path_factory.mktemp("unloadable") / "library.so"
    (source := library.with_suffix(".cpp")).write_text("int absent(); int value = absent();")
    command(*adapter.find_compiler(), "-shared", "-fPIC", source, "-o", library)
    return library.read_bytes()


def load_with(compiled, **patches):
    """Loads the adapter in a new process, whose compiler gives `compiled`, or is missing."""

    def job():
        vars(adapter).update(patches)
        if compiled:
            adapter._compile = lambda: compiled
        return adapter.load()

    return launch(job, 1, backend=None, env={"CXX": "no-such-compiler"})[0]


@pytest.fixture(scope="module")
def loadable():
    return adapter.build().read_bytes()


def test_an_adapter_that_cannot_be_loaded_leaves_the_cache(loadable, unloadable, cache):
    error = load_with(unloadable).error
    assert isinstance(error, instep.Error) and "absent" in str(error) and "CXX" in str(error)
    assert not list(cache.iterdir())
    assert load_with(loadable).value.parent == cache


def test_another_machines_adapter_is_replaced_at_once(loadable, unloadable, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(adapter, "_compile", lambda: unloadable)
        library = adapter.build()
    assert load_with(loadable).value == library
    assert library.read_bytes().startswith(loadable)


def test_a_wheels_adapter_is_used_if_it_fits_and_loads(loadable, unloadable, cache, tmp_path):
    wheel = {"_PACKAGE": tmp_path, "_key": lambda: "this"}
    (carried := tmp_path / toolchain.adapter_name("this")).write_bytes(loadable)
    assert load_with(None, **wheel).value == carried
    assert not cache.exists()
    assert load_with(loadable, **{**wheel, "_key": lambda: "other"}).value.parent == cache

    carried.write_bytes(unloadable)
    said = str(load_with(None, **wheel).error)
    assert f"{carried} cannot be loaded" in said and "no C++ compiler" in said
    assert load_with(loadable, **wheel).value.parent == cache
    assert carried.exists()


def test_the_same_torch_installed_elsewhere_has_the_same_key(tmp_path, monkeypatch):
    here, size = adapter._key(), toolchain._find("lib/libtorch_cpu.so").stat().st_size
    (library := tmp_path / "lib" / "libtorch_cpu.so").parent.mkdir()
    library.touch()
    os.truncate(library, size)
    monkeypatch.setattr(toolchain, "_TORCH", tmp_path)
    assert adapter._key() == here
    os.truncate(library, size + 1)
    assert adapter._key() != here


def test_a_stopped_compiler_is_not_awaited_for_ever(cache, monkeypatch):
    monkeypatch.setattr(adapter, "_compile", lambda: b"binary")
    monkeypatch.setattr(adapter, "_SECONDS_TO_AWAIT_A_COMPILER", 0.2)
    library = adapter.build()
    library.unlink()
    with contextlib.closing(files.Lock(library.with_suffix(".lock"), temporary=True)):
        assert adapter.build().read_bytes().startswith(b"binary")


def test_workflows_on_one_host_need_no_compiler(cache):
    assert run(instep.combine, 2, 1, backend="gloo", env={"CXX": "no-such-compiler"}) == [2, 2]


@pytest.mark.parametrize(
    ("compiler", "advice"), [("no-such-compiler", "Install g\\+\\+"), ("false", "did not compile")]
)
def test_without_a_working_compiler_the_error_says_what_to_do(compiler, advice, cache, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(instep.Error, match=advice):
        adapter.build()
    assert not list(cache.glob("*.so"))


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file is in the way")
    with pytest.raises(instep.Error, match="set INSTEP_CACHE_DIR"):
        adapter.build()


def test_an_unsupported_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cpu")
    with pytest.raises(instep.Error, match=r"supports torch 2\.9 to .*this is torch 2\.6\.0"):
        adapter.build()


def test_doctor_reports_what_it_found_or_what_failed(tmp_path):
    doctor = sys.executable, "-m", "instep", "doctor"
    shown = command(*doctor).stdout
    assert str(adapter.build()) in shown and "an all-reduce works" in shown
    broken = {"INSTEP_CACHE_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    failed = command(*doctor, env=broken, check=False)
    assert failed.returncode == 1 and "FAILED" in failed.stdout
