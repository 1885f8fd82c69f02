"""Tells the user's code from a library's, and an object's settings from its passing state."""

import dis
import functools
import inspect
import os
import re
import socket
import sys
import sysconfig
from pathlib import Path
from typing import Any

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/]*)")
_ROOTS = tuple(f"{each}/" for each in (sysconfig.get_path("stdlib"), Path(__file__).parents[1]))

# Their objects belong to the process. prepare() seeds the random generators.
_OF_THE_PROCESS = re.compile(
    r"_?(io|thread|threading|queue|socket|random|asyncio|concurrent|multiprocessing|subprocess"
    r"|itertools|logging|tempfile|weakref|contextvars|os|tqdm|rich|loguru|wandb|mlflow|accelerate"
    r"|instep|numpy\.random|torch\.(distributed|cuda|optim|utils\.tensorboard)|unittest\.mock)(\.|$)"
    r"|torch\.(_C\.)?(Generator|device|Stream|_distributed_c10d\.\w+)$"
    r"|.*\.(Trainer|Fabric)$"
)
_DEVICE = re.compile(r"(cpu|cuda|xpu|mps)(:\d+)?")
_HUB_FOLDER = re.compile(r"^/.*/(?=models--)")
_GPU_NUMBER = re.compile(
    r"_?(gpu|cuda|((gpu|cuda|torch)_)?device)(_?(id|index|idx))?", re.IGNORECASE
)
_RUNNING = ("__call__", "forward", "randomize")
# By library: where an object was loaded from, and what using it leaves behind.
_NO_SETTING = {
    "transformers": r"_?name_or_path|\w+_file|is_local|local_files_only|_commit_hash|cache"
    r"|transformers_version|deprecation_warnings|_is_hf_initialized",
    "monai": r"filenames|has_series|_buffers|_synced\w*",
    "lightning": r"_trainer|_fabric",
    "pytorch_lightning": r"_trainer|_fabric",
}


@functools.lru_cache(4096)
def is_librarys_file(path: str) -> bool:
    """A package that was installed from a folder, as by `pip install .`, is the user's."""
    if path.startswith("<frozen"):
        return True
    if installed := _INSTALLED.match(path):
        return installed[2] not in _installed_from_folders(installed[1])
    return path.startswith(_ROOTS)


@functools.cache
def _installed_from_folders(site: str) -> set[str]:
    names = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        try:
            installer = origin.with_name("INSTALLER").read_text().strip()
            if installer != "conda" and "dir_info" in origin.read_text():
                listed = origin.with_name("RECORD").read_text().splitlines()
                names |= {re.split("[/,]", line)[0] for line in listed}
        except OSError:
            continue
    return names - {"instep", "torch"}


def is_librarys_module(name: Any) -> bool:
    if (module := sys.modules.get(name)) is None or name in ("__main__", "__mp_main__"):
        return False
    path = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    return path is None or is_librarys_file(str(path))


def is_users(value: Any) -> bool:
    """Of a function, a class or a module."""
    if inspect.isfunction(value):
        return not is_librarys_file(value.__code__.co_filename)
    return not is_librarys_module(value.__name__ if inspect.ismodule(value) else value.__module__)


def public_name(value: Any) -> str:
    """Without the inner modules, between which a library moves things."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return f"{package}.{getattr(value, '__qualname__', None) or getattr(value, '__name__', '')}"


@functools.lru_cache(1024)
def is_of_the_process(kind: type) -> bool:
    return not is_users(kind) and any(
        _OF_THE_PROCESS.match(f"{each.__module__}.{each.__name__}") for each in kind.__mro__[:2]
    )


def names_the_process(name: Any, value: Any) -> bool:
    """Whether this variable, attribute or key says where `fn` runs, and not what it does."""
    if not isinstance(name, str) or type(value) not in (int, str):
        return False
    if _GPU_NUMBER.fullmatch(name):
        return str(value).isdigit()
    distributed = sys.modules["torch.distributed"]
    is_job = distributed.is_initialized()
    match re.split("_", name.lower())[-2:]:
        case ["local", "rank"] | ["world", "size"]:
            return True
        case [*_, "pid"]:  # A patient has one too.
            return bool(value == os.getpid())
        case [*_, "host" | "hostname"]:
            return bool(value == socket.gethostname())
        case [*_, "rank"]:  # A matrix has one too.
            return str(value) == str(distributed.get_rank() if is_job else os.getenv("RANK", "0"))
    return False


def portable(text: str) -> str:
    return "a device" if _DEVICE.fullmatch(text) else _HUB_FOLDER.sub("", text)


@functools.lru_cache(1 << 14)
def is_state(kind: type, name: Any) -> bool:
    """Whether a library keeps something in this attribute that is no setting."""
    patterns = (_NO_SETTING.get(str(x.__module__).partition(".")[0]) for x in kind.__mro__)
    return name in _set_by_calls(kind) or any(x and re.fullmatch(x, str(name)) for x in patterns)


@functools.lru_cache(1024)
def _set_by_calls(kind: type) -> frozenset[str]:
    """Such as a random transform's last draw, unless the constructor takes it too."""
    stored, given = set(), set[str]()
    for each in kind.__mro__:
        if inspect.isfunction(constructor := vars(each).get("__init__")):
            given.update(inspect.signature(constructor).parameters)
        for name in _RUNNING:
            method = vars(each).get(name)
            if inspect.isfunction(method) and (name == "randomize" or not is_users(method)):
                instructions = dis.get_instructions(inspect.unwrap(method))
                stored |= {x.argval for x in instructions if x.opname == "STORE_ATTR"}
    given.discard("do_transform")  # MONAI's base class takes it, and each call draws it.
    return frozenset(name for name in stored if name.strip("_") not in given)
