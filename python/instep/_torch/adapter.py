"""Compiles the torch adapter against the running torch, once, and loads it."""

import contextlib
import hashlib
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

from instep import _core
from instep._support import files, settings
from instep._support.errors import Error

OLDEST_TORCH = (2, 9)
NEWEST_TESTED_TORCH = (2, 16)

_PACKAGE = Path(_core.__file__).parent
_SOURCE = _PACKAGE / "_adapter_source"
_TORCH = Path(torch.__file__).parent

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
    with _lock:
        if _loaded is None:
            library = build()
            torch.ops.load_library(str(library))
            _loaded = library
    return _loaded


def build() -> Path:
    """The path of an adapter that fits its checksum, compiled now if there is none."""
    _check_torch()
    library = settings.cache_folder() / f"adapter-torch{torch.__version__}-{_key()}.so"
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
    except Error as error:
        if library.exists():
            raise Error(f"the adapter {library} is damaged, and was not rebuilt: {error}") from None
        raise
    with files.draft_beside(library) as file:
        file.write(binary)
        files.add_trailer(file)
        files.publish(file, library, keep=_is_intact)  # Another host may have loaded that one.


def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _supported_range() -> str:
    return "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TESTED_TORCH)


def _check_torch() -> None:
    if _torch_release() < OLDEST_TORCH:
        raise Error(
            f"instep supports torch {_supported_range()}, but this is torch {torch.__version__}; "
            "upgrade torch"
        )
    if not torch.compiled_with_cxx11_abi():
        raise Error(
            "this torch was built with the old C++ ABI; install one from PyPI or conda-forge"
        )


def _find(relative: str) -> Path:
    """Wheels keep torch's files inside the package, conda-forge in the environment."""
    for root in (_TORCH, *_TORCH.parents[3:4], Path(sys.prefix)):
        if (root / relative).exists():
            return root / relative
    raise Error(f"instep needs torch's {relative}, which this installation of torch lacks")


def _key() -> str:
    """Changes with anything that the adapter's binary depends on."""
    library = _find("lib/libtorch_cpu.so").stat()
    # The rest of torch's configuration describes the CPU at hand, not the build.
    build = [line for line in torch.__config__.show().splitlines() if "Build settings" in line]
    facts = (build, torch.compiled_with_cxx11_abi(), library.st_size, library.st_mtime_ns)
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(_SOURCE.rglob("*.?pp")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def find_compiler() -> list[str] | None:
    return next((words for words in settings.compilers() if shutil.which(words[0])), None)


def compile_flags() -> list[str]:
    header = _find("include/torch/csrc/distributed/c10d/Backend.hpp")
    has_gather = " gather_into_tensor(" in header.read_text()
    has_timeout = " getTimeout(" in header.with_name("Work.hpp").read_text()
    return [
        *("-std=c++20", "-O2", "-fPIC"),
        f"-isystem{header.parents[4]}",
        f"-isystem{header.parents[4]}/torch/csrc/api/include",
        f"-DINSTEP_TORCH_HAS_GATHER_INTO_TENSOR={int(has_gather)}",
        f"-DINSTEP_TORCH_HAS_WORK_TIMEOUT={int(has_timeout)}",
    ]


def link_flags() -> list[str]:
    return ["-shared", f"-L{_find('lib/libtorch_cpu.so').parent}", "-ltorch_cpu", "-lc10"]


def _compile() -> bytes:
    compiler = find_compiler()
    if compiler is None:
        tried = ", ".join(words[0] for words in settings.compilers())
        raise Error(
            f"instep compiles a small adapter for your torch once, but found no C++ compiler "
            f"(tried {tried}). Install g++ 11 or later, or name one in CXX; or run `instep doctor` "
            "where there is one, and point INSTEP_CACHE_DIR at the result."
        )
    print(f"instep: compiling the adapter for torch {torch.__version__}, once", file=sys.stderr)
    # One translation unit, since nearly all the time goes into reading torch's headers.
    sources = sorted(source.relative_to(_SOURCE) for source in _SOURCE.rglob("*.cpp"))
    unit = "".join(f'#include "{source}"\n' for source in sources)
    with tempfile.TemporaryDirectory(prefix="instep-") as scratch:
        built = Path(scratch, "adapter.so")
        command = [*compiler, *compile_flags(), f"-I{_SOURCE}"]
        command += ["-xc++", "-", "-o", str(built), *link_flags(), f"-L{_PACKAGE}", "-linstep"]
        done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise Error(
                f"instep's adapter did not compile with {compiler[0]} for torch "
                f"{torch.__version__}. It supports torch {_supported_range()}, and needs g++ 11 or "
                f"later (name one in CXX).\n{done.stderr[-3000:]}"
            )
        return built.read_bytes()
