"""The settings that Python reads. The core's are in src/call/settings.hpp."""

import os
import shlex
from pathlib import Path


def cache_folder() -> Path:
    """Where compiled torch adapters are kept."""
    if chosen := os.environ.get("INSTEP_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "instep"


def compilers() -> list[list[str]]:
    """Commands that might compile C++, best first."""
    if chosen := os.environ.get("CXX"):
        return [shlex.split(chosen)]
    return [["c++"], ["g++"], ["clang++"]]
