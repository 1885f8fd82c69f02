"""Finds the adapter for the running torch, in the wheel or the cache, or compiles it; loads it."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from instep import _core
from instep._support import files, settings
from instep._support.errors import Error
from instep._torch import toolchain

_PACKAGE = Path(_core.__file__).parent

_SECONDS_TO_AWAIT_A_COMPILER = 300
_SECONDS_BETWEEN_LOOKS = 0.1

_lock = threading.Lock()
_loaded: Path | None = None


class _CacheError(Error, OSError):
    """The adapter's folder cannot be used."""


def is_loaded() -> bool:
    return _loaded is not None


def load() -> Path:
    """Makes `torch.ops.instep` available, and returns the adapter's path."""
    global _loaded
    with _lock, _as_instep_errors():
        if _loaded is None:
            _loaded = _load_or_compile()
    return _loaded


def build() -> Path:
    """The path of a whole adapter for this torch, compiled now if there is none."""
    with _as_instep_errors():
        carried, cached = _places()
        return carried if carried.exists() else _build_in_cache(cached)


def find_compiler() -> list[str] | None:
    return next((words for words in settings.compilers() if shutil.which(words[0])), None)


@contextlib.contextmanager
def _as_instep_errors() -> Iterator[None]:
    try:
        yield
    except toolchain.BuildError as error:
        raise Error(str(error)) from None


def _places() -> tuple[Path, Path]:
    """Where the wheel would carry this torch's adapter, and where the cache would keep it."""
    toolchain.check_torch()
    name = toolchain.adapter_name(_key())
    return _PACKAGE / name, settings.cache_folder() / name


def _key() -> str:
    return toolchain.key(_PACKAGE / toolchain.SOURCE)


def _load_or_compile() -> Path:
    """An adapter from another machine or compiler may need libraries that are missing here."""
    carried, cached = _places()
    refusals = []
    for library, is_there in ((carried, Path.exists), (cached, _is_intact)):
        try:
            if is_there(library):
                return _load(library)
        except OSError:  # _build_in_cache() explains a cache that cannot be read.
            pass
        except Error as error:
            refusals.append(str(error))
    try:
        return _load(_build_in_cache(cached))
    except (Error, toolchain.BuildError) as error:
        if not refusals:
            raise
        raise Error("\n".join([*refusals, str(error)])) from None


def _load(library: Path) -> Path:
    found = None
    try:
        found = library.stat()
        torch.ops.load_library(str(library))
    except OSError as error:
        with contextlib.suppress(OSError):  # Another rank may have removed or replaced it.
            if library.parent != _PACKAGE and found and os.path.samestat(found, library.stat()):
                library.unlink()
        raise Error(
            f"instep's adapter {library} cannot be loaded ({error.__cause__ or error}). Build it "
            "with a compiler whose libraries this Python finds; CXX names the compiler"
        ) from None
    return library


def _build_in_cache(library: Path) -> Path:
    try:
        if not _is_intact(library):
            files.make_folder(library.parent)
            with _turn_to_compile(library):
                if not _is_intact(library):
                    _store(library)
    except OSError as error:
        failure = _CacheError(
            f"instep cannot keep its torch adapter as {library} ({error}); "
            "set INSTEP_CACHE_DIR to a folder that you can write to"
        )
        failure.errno = error.errno
        raise failure from error
    return library


def _is_intact(library: Path) -> bool:
    """The dynamic loader checks nothing: a library that is cut short ends in SIGBUS."""
    try:
        with library.open("rb") as file:
            return files.fits_trailer(file)
    except FileNotFoundError:
        return False


def _turn_to_compile(library: Path) -> contextlib.AbstractContextManager[object]:
    """The lock only saves work, so a holder that is stopped is not awaited for ever."""
    deadline = time.monotonic() + _SECONDS_TO_AWAIT_A_COMPILER
    while time.monotonic() < deadline and not _is_intact(library):
        try:
            return contextlib.closing(files.Lock(library.with_suffix(".lock"), temporary=True))
        except files.Busy:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    return contextlib.nullcontext()


def _store(library: Path) -> None:
    try:
        binary = _compile()
    except (Error, toolchain.BuildError) as error:
        if library.exists():
            raise Error(f"the adapter {library} is damaged, and was not rebuilt: {error}") from None
        raise
    with files.draft_beside(library) as file:
        file.write(binary)
        files.add_trailer(file)
        files.publish(file, library, keep=_is_intact)  # Another host may have loaded that one.


def _compile() -> bytes:
    compiler = find_compiler()
    if compiler is None:
        tried = ", ".join(words[0] for words in settings.compilers())
        raise Error(
            f"instep compiles a small adapter for your torch once, but found no C++ compiler "
            f"(tried {tried}). Install g++ 11 or later, or name one in CXX; or, where there is "
            "one, build instep beside this torch with `pip wheel --no-build-isolation`, and "
            "install that wheel here."
        )
    print(f"instep: compiling the adapter for torch {torch.__version__}, once", file=sys.stderr)
    return toolchain.compile_adapter(_PACKAGE, compiler)
