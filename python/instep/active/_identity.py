"""Knows a sample again by its content, wherever the pool has put it."""

import contextlib
import ctypes
import hashlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from instep._support import rng


def bytes_of(tensor: Tensor) -> bytes:
    plain = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(plain.data_ptr(), plain.nbytes)


class _ContentPickler(pickle.Pickler):
    """A tensor's own pickle holds its address, and all of the storage that it is a view of."""

    def persistent_id(self, value: Any) -> str | None:
        numpy = sys.modules.get("numpy")
        if isinstance(value, Tensor):
            data = bytes_of(value)
        elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
            data = ascii(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        else:
            return None
        return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(data).hexdigest()}"


def load(pool: Any, id: int) -> tuple[Any, str | None]:
    """A sample and its digest, within `rng.kept()`.

    Both are None if it cannot be loaded or pickled; a person may still label or skip it.
    """
    digest = hashlib.sha256()
    pickler = _ContentPickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # Or equal parts would pickle in another way when they are one object.
    rng.seed_all(0)  # A random transform then does the same at every place in the pool.
    with contextlib.suppress(Exception), torch.no_grad():
        pickler.dump(sample := pool[id])
        return sample, digest.hexdigest()[:16]
    return None, None


def digests(pool: Any, ids: Iterable[int]) -> list[str | None]:
    with rng.kept():
        return [load(pool, id)[1] for id in ids]


def search(pool: Any, sought: Mapping[str, str], among: Iterator[int]) -> dict[str, int]:
    """The ids of those keys whose digest is found. Equal samples get an id each."""
    waiting: dict[str | None, list[str]] = {}
    for key, digest in reversed(list(sought.items())):
        waiting.setdefault(digest, []).append(key)
    found: dict[str, int] = {}
    with rng.kept():
        while len(found) < len(sought) and (id := next(among, None)) is not None:
            if keys := waiting.get(load(pool, id)[1]):
                found[keys.pop()] = id
    return found
