"""How the adapter is named and compiled for the running torch.

A wheel's build runs this file as `toolchain.py PACKAGE COMPILER`, before instep can be imported.
So it imports nothing of instep's.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

OLDEST_TORCH = (2, 9)
NEWEST_TESTED_TORCH = (2, 16)
SOURCE = "_adapter_source"

_SUPPORTED = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TESTED_TORCH)
_TORCH = Path(torch.__file__).parent


class BuildError(Exception):
    """There can be no adapter with this torch and compiler."""


def check_torch() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise BuildError(
            f"instep supports torch {_SUPPORTED}, but this is torch {torch.__version__}; "
            "upgrade torch"
        )
    if not torch.compiled_with_cxx11_abi():
        raise BuildError(
            "this torch was built with the old C++ ABI; install one from PyPI or conda-forge"
        )


def _find(relative: str) -> Path:
    """Wheels keep torch's files inside the package, conda-forge in the environment."""
    for root in (_TORCH, *_TORCH.parents[3:4], Path(sys.prefix)):
        if (root / relative).exists():
            return root / relative
    raise BuildError(f"instep needs torch's {relative}, which this installation of torch lacks")


def key(source: Path) -> str:
    """Changes with torch's build and the C++ in `source`, not with where or when they were put."""
    # The rest of torch's configuration describes the CPU at hand, not the build.
    build = [line for line in torch.__config__.show().splitlines() if "Build settings" in line]
    facts = (build, torch.version.git_version, _find("lib/libtorch_cpu.so").stat().st_size)
    digest = hashlib.sha256(repr(facts).encode())
    for file in sorted(source.rglob("*.?pp")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def adapter_name(key: str) -> str:
    return f"adapter-torch{torch.__version__}-{key}.so"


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


def compile_adapter(package: Path, compiler: list[str]) -> bytes:
    """`package` is the folder with the core's library and the adapter's source."""
    source = package / SOURCE
    # One translation unit, since nearly all the time goes into reading torch's headers.
    files = sorted(file.relative_to(source) for file in source.rglob("*.cpp"))
    unit = "".join(f'#include "{file}"\n' for file in files)
    with tempfile.TemporaryDirectory(prefix="instep-") as scratch:
        built = Path(scratch, "adapter.so")
        command = [*compiler, *compile_flags(), f"-I{source}"]
        command += ["-xc++", "-", "-o", str(built), *link_flags(), f"-L{package}", "-linstep"]
        done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise BuildError(
                f"instep's adapter did not compile with {compiler[0]} for torch "
                f"{torch.__version__}. It supports torch {_SUPPORTED}, and needs g++ 11 or "
                f"later (name one in CXX).\n{done.stderr[-3000:]}"
            )
        return built.read_bytes()


def _add_to_wheel(package: Path, compiler: list[str]) -> None:
    try:
        check_torch()
    except BuildError as error:  # pip may be about to replace this torch.
        print(f"The wheel carries no adapter: {error}", file=sys.stderr)
    else:
        library = package / adapter_name(key(package / SOURCE))
        library.write_bytes(compile_adapter(package, compiler))


if __name__ == "__main__":
    _add_to_wheel(Path(sys.argv[1]), sys.argv[2:])
