"""A digest of all that decides what `fn` does: its code, and the values that this refers to.

The user's functions and classes count by their code, and a library's by name. Of a holder of
settings, such as parsed arguments, only what the code reads counts.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from instep._cache import libraries, records
from instep._cache.code import Use, code_of
from instep._cache.prepared import Prepared
from instep._cache.records import digest
from instep._cache.versions import Fingerprint
from instep._cache.watched import stamp_at
from instep._torch import metadata, objects

_MISSING: Any = object()
_MOST_PARTS = 2000
_DEEPEST_PART = 4
_HOLDERS = (argparse.Namespace, types.SimpleNamespace)
_MAPPINGS = (dict, collections.UserDict, collections.ChainMap, types.MappingProxyType)
_COLLECTIONS = (list, set, collections.deque)
_WRAPPED = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}

_before_running: dict[tuple[str, str], str] = {}
"""What parts were before some `fn` itself changed them, as it does a cache or a counter."""


def fingerprint_of(fn: Any) -> Fingerprint:
    walk = _Walk({})
    try:
        return Fingerprint(walk.use("fn", fn, (("call",),), {}), walk.parts)
    except Exception as error:
        raise ValueError(
            f"prepare() cannot tell whether {walk.latest} has changed ({error!r}). Pass "
            "watch_fn=False, and put fn's settings into version"
        ) from error


def forgive_changes(fn: Any, before: Fingerprint) -> None:
    """After `fn` has run, so that the next call in this process finds the same fingerprint."""
    with contextlib.suppress(Exception):
        _Walk(before.parts).use("fn", fn, (("call",),), {})


def _joined(*parts: Any) -> str:
    return digest([ascii(parts).encode()])


class _Walk:
    """Each method returns a text that stands for a value. A `label` of "" makes no part."""

    def __init__(self, expected: dict[str, str]) -> None:
        self.parts: dict[str, str] = {}
        self.latest = "fn"
        self._expected = expected
        self._seen: dict[Any, tuple[str, Any]] = {}  # It holds the values, so that ids stay theirs.
        self._labels = collections.Counter[str]()

    def use(self, label: str, value: Any, use: Use, scope: Mapping[str, Any]) -> str:
        """Of what the use reaches."""
        name = label
        for kind, *details in use:
            if kind == "add" and isinstance(value, _COLLECTIONS):
                return ""
            if kind == "argument" and (taken := _taken_by(scope.get(details[0]), details[1])):
                if type(value) not in (int, str):
                    return self._function(scope[details[0]], {taken: (label, value)})
            elif kind == "call":
                value = _called(value)
            elif kind in ("attribute", "item"):
                if (member := _member(value, kind, details[0])) is _MISSING:
                    break
                if not inspect.ismethod(member):
                    name = details[0]
                    label += f".{name}" if kind == "attribute" else f"[{name!r}]"
                value = member
        return self._named(label, name, value)

    def _named(self, label: str, name: Any, value: Any) -> str:
        if libraries.names_the_process(name, value):
            return "of the process"
        self.latest = label or self.latest
        return self._part(label, self._value(label, value))

    def _part(self, label: str, text: str) -> str:
        if not label:
            return text
        self._labels[label] += 1
        if self._labels[label] > 1:
            label += f" ({self._labels[label]})"
        text = _joined(text)[:16]
        if self._expected.get(label, text) != text:
            _before_running[label, text] = self._expected[label]
        text = _before_running.get((label, text), text)
        self.parts[label] = text
        return text

    def _below(self, label: str, step: str) -> str:
        is_shallow = label.count(".") + label.count("[") < _DEEPEST_PART
        return label + step if label and is_shallow and len(self.parts) < _MOST_PARTS else ""

    def _value(self, label: str, value: Any) -> str:
        if type(value) is str:
            return ascii(libraries.portable(value))
        if type(value) is int:
            return hex(value)
        if value is None or type(value) in (bool, float, complex, bytes, range, slice, torch.dtype):
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "itself", value
            self._seen[id(value)] = _joined(*self._contents(label, value)), value
        return self._seen[id(value)][0]

    def _contents(self, label: str, value: Any) -> Iterator[Any]:
        kind: type = type(value)
        if inspect.ismodule(value):
            is_users = libraries.is_users(value)
            yield self._attributes(label, kind, _own_members(value)) if is_users else value.__name__
        elif isinstance(value, type):
            yield self._class(value)
        elif isinstance(value, functools.partial):
            yield self._callable(label, value.func, value.args, value.keywords)
        elif inspect.ismethod(value) or inspect.isfunction(value):
            yield self._callable(label, value, (), {})
        elif inspect.isbuiltin(value):
            owner = value.__self__
            yield value.__name__, "" if inspect.ismodule(owner) else self._value(label, owner)
        elif isinstance(value, Prepared):
            yield value.__getstate__()["attributes"]["_summaries"]  # Checksums of its content.
        elif libraries.is_of_the_process(kind):
            yield "of the process"
        elif isinstance(value, Tensor):
            yield self._tensor(value)
        elif isinstance(value, nn.Module):
            yield from self._module(label, value)
        elif not libraries.is_users(kind) and "__wrapped__" in getattr(value, "__dict__", ()):
            yield self._value(label, value.__wrapped__)
        else:
            yield self._value("", kind)
            yield from self._object(label, value)

    def _callable(self, label: str, fn: Any, given: tuple[Any, ...], named: dict[str, Any]) -> str:
        labelled = [(f"{label}'s argument {at}", each) for at, each in enumerate(given)]
        if inspect.ismethod(fn := _called(fn)):
            fn, labelled = fn.__func__, [(label, fn.__self__), *labelled]
        bound, rest = {}, []
        places: dict[Any, tuple[str, Any]] = dict(enumerate(labelled))
        for place, pair in (places | {key: (key, named[key]) for key in sorted(named)}).items():
            if name := _taken_by(fn, place):
                bound[name] = (name if "'s argument" in pair[0] else pair[0], pair[1])
            else:
                rest.append((place, self._named(pair[0], place, pair[1])))
        if not inspect.isfunction(fn):
            return _joined(self._value(label, fn), rest)
        if libraries.is_users(fn):
            return _joined(self._function(fn, bound), rest)
        inner = [fn.__wrapped__] if hasattr(fn, "__wrapped__") else _closure(fn).values()
        return _joined(libraries.public_name(fn), [self._value(label, x) for x in inner], rest)

    def _function(self, fn: Any, bound: dict[str, tuple[str, Any]]) -> str:
        """`bound` has the label and value of the parameters that are known."""
        key = id(fn), *((name, id(value)) for name, (_, value) in bound.items())
        if key in self._seen:
            return self._seen[key][0]
        self._seen[key] = "itself", (fn, bound)
        code = code_of(fn.__code__, fn.__globals__)
        scope = {name: fn.__globals__[name] for name in code.globals if name in fn.__globals__}
        scope = {name: value for name, value in scope.items() if not _is_special(name)}
        scope |= _closure(fn) | _defaults(fn) | _imported(fn, code.imports)
        scope |= {name: value for name, (_, value) in bound.items()}
        texts = [self._part(f"the code of {fn.__qualname__}", code.text)]
        # super() takes the first argument without naming it.
        whole = fn.__code__.co_varnames[:1] if "__class__" in scope else ()
        for name in sorted(scope):
            uses = [()] if code.uses is None or name in whole else code.uses.get(name, [])
            label = bound[name][0] if name in bound else name
            texts += [name + self.use(label, scope[name], use, scope) for use in uses]
        self._seen[key] = _joined(texts), (fn, bound)
        return self._seen[key][0]

    def _class(self, kind: type) -> str:
        if not libraries.is_users(kind):
            return libraries.public_name(kind)
        members = dict(_class_members(kind))
        bases = [self._value("", each) for each in kind.__bases__]
        return _joined(bases, self._attributes(kind.__name__, type, members))

    def _tensor(self, tensor: Tensor) -> str:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return "without values"
        if not objects.is_unwrapped(tensor):
            return self._attributes("", Tensor, vars(tensor))
        plain = tensor.detach()
        plain = plain if type(plain) is Tensor else objects.as_plain(plain)
        parts: list[Any] = [plain]
        if plain.is_nested:
            parts = list(plain.unbind())
        elif plain.is_quantized:
            parts = [plain.dequantize()]
        elif plain.layout != torch.strided:
            sparse = plain.to_sparse().coalesce()
            parts = [sparse.shape, sparse.indices(), sparse.values()]
        if metadata.is_meta_tensor(tensor):
            parts.append(tensor.affine)  # type: ignore[attr-defined]
        return digest(records.encode(parts, "a tensor that fn refers to", False))

    def _module(self, label: str, module: nn.Module) -> Iterator[Any]:
        kind, own = type(module), vars(module)
        if inner := _WRAPPED.get(kind.__name__):
            yield from self._module(label, getattr(module, inner))
            return
        if isinstance(module, torch.jit.ScriptModule):  # Its names hold numbers of the process.
            yield re.sub(r"___torch_mangle_\d+\.", "", getattr(module, "code", ""))
            own = {"training": module.training}
        else:
            yield self._value("", kind)
        members = {name: each for name, each in own.items() if name not in _OF_EVERY_MODULE}
        members |= dict(module.named_parameters(recurse=False))
        yield self._attributes(label, kind, members | dict(module.named_buffers(recurse=False)))
        for name, child in own.get("_modules", dict(module.named_children())).items():
            yield name, self._named(self._below(label, f".{name}"), name, child)
        for hooks in ("_forward_pre_hooks", "_forward_hooks"):
            yield [self._value("", each) for each in own.get(hooks, {}).values()]

    def _object(self, label: str, value: Any) -> Iterator[Any]:
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, enum.Enum):
            yield value.name, self._value("", value.value)
        elif isinstance(value, os.PathLike):
            yield libraries.portable(os.fsdecode(value))
        elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            yield self._array(numpy, value)
        elif hasattr(kind, "iloc"):  # Of pandas.
            yield self._value("", [each.to_numpy() for each in (*value.axes, value)])
        elif kind.__module__ == "tokenizers" and hasattr(kind, "to_str"):
            yield value.to_str()
        elif (items := self._items(label, value)) is not None or libraries.is_users(kind):
            yield items
            if libraries.is_users(kind):
                yield self._attributes(label, kind, _state_of(value))
        else:
            yield from self._reduced(label, value)

    def _items(self, label: str, value: Any) -> Any:
        """None unless it is one of Python's containers or plain values."""
        if _is_mapping(value):
            pairs = dict.items(value) if isinstance(value, dict) else value.items()
            return [(self._value("", key), self._named("", key, item)) for key, item in pairs]
        if isinstance(value, (set, frozenset)):
            return sorted(self._value("", each) for each in value)
        kind: Any
        for kind in (list, tuple, collections.deque):
            if isinstance(value, kind):
                each = kind.__iter__(value)  # A subclass's own may load samples.
                return [self._value(self._below(label, f"[{n}]"), x) for n, x in enumerate(each)]
        for plain in (str, bytes, int, float):
            if isinstance(value, plain):
                return plain.__repr__(value)  # type: ignore[arg-type]
        return None

    def _array(self, numpy: Any, array: Any) -> str:
        whole = array
        while isinstance(whole.base, numpy.ndarray):
            whole = whole.base
        if isinstance(whole, numpy.memmap) and whole.filename and whole.mode != "c":
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            return _joined(stamp_at(whole.filename), start, array.shape, array.strides, array.dtype)
        if array.dtype.hasobject:
            return self._value("", array.tolist())
        if isinstance(array, numpy.ma.MaskedArray):
            return self._value("", [array.data, array.mask])
        return digest(records.encode(numpy.asarray(array), "an array that fn refers to", False))

    def _reduced(self, label: str, value: Any) -> Iterator[Any]:
        """A library's object, by what pickle would keep of it."""
        kind = type(value)
        if isinstance(value, re.Pattern):
            yield value.pattern, value.flags
            return
        try:
            reduced: Any = value.__reduce_ex__(4)
        except Exception:
            reduced = None, (), getattr(value, "__dict__", None)
        _, arguments, state, *members = [
            *(reduced if type(reduced) is tuple else (0, reduced)),
            None,
        ]
        yield self._value("", arguments), [self._value("", list(x or ())) for x in members[:2] if x]
        if type(state) is not dict:
            yield self._value("", state)
            return
        if kind.__module__.startswith("transformers."):
            state = _without_call_settings(kind, state)
        yield self._attributes(label, kind, state)

    def _attributes(self, label: str, kind: type, members: Mapping[str, Any]) -> str:
        names = sorted((name for name in members if not libraries.is_state(kind, name)), key=str)
        return _joined(
            [(x, self._named(self._below(label, f".{x}"), x, members[x])) for x in names]
        )


def _without_call_settings(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer of transformers sets its backend's truncation and padding at each call."""
    state = dict(state)
    if to_json := getattr(state.get("_tokenizer"), "to_str", None):
        described = json.loads(to_json()) | {"truncation": None, "padding": None}
        state["_tokenizer"] = json.dumps(described, sort_keys=True)
    if isinstance(given := state.get("init_kwargs"), dict):
        state["init_kwargs"] = {
            x: given[x] for x in sorted(given) if not libraries.is_state(kind, x)
        }
    return state


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_mapping(value: Any) -> bool:
    """One that is in memory, unlike an HDF5 file."""
    is_config = type(value).__module__.startswith("omegaconf.") and isinstance(value, Mapping)
    return is_config or isinstance(value, _MAPPINGS)


def _member(value: Any, kind: str, name: Any) -> Any:
    """What a holder has under that name; a property as its method."""
    cls = type(value)
    if _is_mapping(value) and not libraries.is_users(cls):
        return value.get(name) if kind == "item" or not hasattr(cls, name) else _MISSING
    if kind == "item" or isinstance(value, (type, nn.Module, Tensor)):
        return _MISSING
    if inspect.ismodule(value):
        return vars(value).get(name, _MISSING) if libraries.is_users(value) else _MISSING
    if not (isinstance(value, _HOLDERS) or libraries.is_users(cls)):
        return _MISSING
    shared = inspect.getattr_static(cls, name, _MISSING)
    if isinstance(shared, (property, functools.cached_property)):
        return types.MethodType(getattr(shared, "fget", None) or shared.func, value)  # type: ignore[union-attr]
    if name in (own := _state_of(value)):
        return own[name]
    if inspect.isfunction(shared):
        return types.MethodType(shared, value)
    return _MISSING if hasattr(type(shared), "__get__") else shared


def _called(value: Any) -> Any:
    """The user's own `__call__`, which may read only some of its object."""
    method = inspect.getattr_static(type(value), "__call__", None)
    is_own = inspect.isfunction(method) and libraries.is_users(method)
    return types.MethodType(method, value) if is_own else value  # type: ignore[arg-type]


def _taken_by(fn: Any, place: int | str) -> str | None:
    """The parameter that gets this argument, if `fn` is the user's."""
    if not (inspect.isfunction(fn) and libraries.is_users(fn)):
        return None
    code = fn.__code__
    if isinstance(place, int):
        return code.co_varnames[place] if place < code.co_argcount else None
    return place if place in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None


def _closure(fn: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _defaults(fn: Any) -> dict[str, Any]:
    names = reversed(fn.__code__.co_varnames[: fn.__code__.co_argcount])
    positional = zip(names, reversed(fn.__defaults__ or ()), strict=False)
    return {**dict(positional), **(fn.__kwdefaults__ or {})}


def _imported(fn: Any, imports: list[tuple[str, int, str | None, str]]) -> dict[str, Any]:
    """The user's modules that `fn` imports when it runs. A library is left to be loaded then."""
    found = {}
    for name, level, taken, variable in imports:
        with contextlib.suppress(Exception):  # fn will meet it, if it gets there.
            if not level:
                spec: Any = importlib.util.find_spec(name.partition(".")[0])
                path = spec.origin or next(iter(spec.submodule_search_locations))
                if not os.path.isabs(path) or libraries.is_librarys_file(path):  # noqa: PTH117
                    continue
            module = importlib.__import__(
                name, fn.__globals__, None, [taken] if taken else [], level
            )
            if not taken and variable != name.partition(".")[0]:
                module = sys.modules[name]
            found[variable] = getattr(module, taken) if taken else module
    return found


def _state_of(value: Any) -> dict[str, Any]:
    state = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if inspect.ismemberdescriptor(member) and "__slots__" in vars(kind):
                state[name] = getattr(value, name, None)
            elif isinstance(member, functools.cached_property):
                state.pop(name, None)
    return state


def _own_members(module: types.ModuleType) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if not _is_special(name)}


def _class_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Those that its author wrote. What Python adds differs between its versions."""
    if issubclass(kind, enum.Enum):
        yield from ((name, each.value) for name, each in kind.__members__.items())
    if is_generated := dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            yield f"{field.name}'s default", [field.default, field.default_factory]
    for name, member in vars(kind).items():
        for way in ("__func__", "fget", "func"):
            if hasattr(type(member), "__get__") and not inspect.isfunction(member):
                member = getattr(member, way, member)
        if inspect.isfunction(member):
            file = inspect.unwrap(member).__code__.co_filename
            is_added = file == "<string>" and (is_generated or issubclass(kind, tuple))
            if not (is_added or libraries.is_librarys_file(file) or name.startswith("__annotate")):
                yield name, member
        elif hasattr(member, "cache_info") or not (
            _is_special(name)
            or hasattr(type(member), "__get__")
            or issubclass(kind, (enum.Enum, tuple))
            or name.startswith("_abc_")
        ):
            yield name, member
