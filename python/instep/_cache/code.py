"""What a function's code says, and how it uses its variables.

Both come from the syntax tree, which is alike in all Python versions. Bytecode stands in where
there is no source, or where the file no longer holds the code that runs.
"""

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[Any, ...]
"""("attribute", name), ("item", key), ("call",), ("add", method) or ("argument", callee, place)."""
Use = tuple[Step, ...]
"""What an expression does with a variable, as far as that can be followed."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IDLE_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_IDLE_INSTRUCTIONS = {"NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN"}
_ONLY_ADD = {"append", "extend", "add", "write"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LAMBDA_LINES = 1 << 24  # Past the end of any file.


class Code(NamedTuple):
    text: str
    uses: dict[str, list[Use]] | None
    """By variable, without those that only write. None if there is no telling."""
    globals: list[str]
    imports: list[tuple[str, int, str | None, str]]
    """Those in its body: the module, its level, the name taken from it, and the variable."""


def code_of(code: CodeType, namespace: dict[str, Any]) -> Code:
    linecache.checkcache(code.co_filename)
    return _analysed(code, "".join(linecache.getlines(code.co_filename, namespace)))


@functools.lru_cache(1024)
def _analysed(code: CodeType, source: str) -> Code:
    instructions = _instructions(code)
    loaded = {
        each.argval
        for inner in _nested(code)
        for each in dis.get_instructions(inner)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    for compiled, node in _functions_in(source).get(code.co_name, ()):
        if _instructions(compiled) == instructions:
            body: Any = node.body if isinstance(node.body, list) else [node.body]
            tree = ast.Module(body, [])
            text = repr([_parameters(code), _plain(tree, _numbered_locals(node))])
            return Code(text, _uses_in(tree), sorted(loaded), list(_imports_in(tree)))
    return Code(instructions, None, sorted(loaded), [])


@functools.lru_cache(16)
def _functions_in(source: str) -> dict[str, list[tuple[CodeType, _Function]]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing it has shown them.
            tree, nodes = ast.parse(source), dict[int, _Function]()
            for node in ast.walk(tree):
                if isinstance(node, ast.Lambda):  # Several may share a line.
                    node.lineno = node.end_lineno = _LAMBDA_LINES + len(nodes)
                    node.col_offset = node.end_col_offset = 0
                    nodes[node.lineno] = node
                elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    nodes[min(each.lineno for each in (node, *node.decorator_list))] = node
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    found: dict[str, list[tuple[CodeType, _Function]]] = {}
    for code in _nested(module):
        if code.co_firstlineno in nodes:
            found.setdefault(code.co_name, []).append((code, nodes[code.co_firstlineno]))
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _instructions(code: CodeType) -> str:
    """Without what depends on the lines, or on the statements that it was compiled with."""
    kept, places = list[tuple[dis.Instruction, str, Any]](), {}
    for each in dis.get_instructions(code):
        places[each.offset] = len(kept)
        name = each.opname.replace("_BORROW", "").replace("LOAD_METHOD", "LOAD_ATTR")
        if name.count("_FAST") == 2:  # Two in one.
            first, second, _ = name.replace("_FAST_", "_FAST").split("_FAST")
            kept += zip((each, each), (f"{first}_FAST", f"{second}_FAST"), each.argval, strict=True)
        elif name == "STORE_NAME" and each.argval == "__firstlineno__":
            kept.pop()
        elif name not in _IDLE_INSTRUCTIONS:
            kept.append((each, name, each.argval))
    listed = [
        (name, places.get(value) if each.opcode in _JUMPS else _constant(value))
        for each, name, value in kept
    ]
    return repr([_parameters(code), listed])


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _instructions(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def _numbered_locals(function: _Function) -> dict[str, int]:
    """So that renaming one changes nothing."""
    stored, fixed = dict[str, int](), set[str]()
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            stored.setdefault(node.id, len(stored))
        elif isinstance(node, ast.arg):
            fixed.add(node.arg)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            fixed.update(node.names)
    return {name: number for number, name in enumerate(x for x in stored if x not in fixed)}


def _plain(node: Any, numbers: dict[str, int]) -> Any:
    """Without docstrings and annotations, and the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return [_plain(each, numbers) for each in node if not _is_idle(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.Name):
        return "Name", numbers.get(node.id, node.id)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _plain(ast.Assign([node.target], node.value), numbers)
    if isinstance(node, ast.JoinedStr):  # Some versions add empty strings.
        parts = [each for each in node.values if getattr(each, "value", None) != ""]
        return "JoinedStr", _plain(parts, numbers)
    if not isinstance(node, ast.AST):
        return node
    fields = ((k, _plain(v, numbers)) for k, v in ast.iter_fields(node) if k not in _IDLE_FIELDS)
    return type(node).__name__, sorted(each for each in fields if each[1] not in (None, []))


def _is_idle(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _uses_in(tree: ast.AST) -> dict[str, list[Use]]:
    parents, names, waiting = {}, [], [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name):
            names.append(node)
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and field not in _IDLE_FIELDS:
                    parents[child] = node
                    waiting.append(child)
    uses: dict[str, set[Use]] = {}
    for name in names:
        if (use := _use_of(name, parents)) is not None:
            uses.setdefault(name.id, set()).add(use)
    return {name: sorted(found, key=ascii) for name, found in uses.items()}


def _use_of(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Use | None:
    """None if it only writes, as to a counter or a log."""
    steps: list[Step] = []
    while not isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        parent = parents[node]
        match parent:
            case ast.Attribute(attr=name):
                steps.append(("attribute", name))
            case ast.Subscript(value=value, slice=ast.Constant(key)) if value is node:
                steps.append(("item", key))
            case ast.Subscript(value=value, ctx=ast.Store()) if value is node:
                return None
            case ast.Call(func=function, args=arguments) if function is node:
                method = getattr(node, "attr", None)
                if method in _ONLY_ADD and isinstance(parents[parent], ast.Expr):
                    return (*steps[:-1], ("add", method))
                if method == "get" and arguments and isinstance(arguments[0], ast.Constant):
                    return (*steps[:-1], ("item", arguments[0].value))
                return (*steps, ("call",))
            case ast.Call(func=ast.Name(callee), args=arguments):
                if not any(isinstance(each, ast.Starred) for each in arguments):
                    steps.append(("argument", callee, list[ast.AST](arguments).index(node)))
                return tuple(steps)
            case ast.keyword(arg=str(name)):
                if callee := getattr(getattr(parents[parent], "func", None), "id", ""):
                    steps.append(("argument", callee, name))
                return tuple(steps)
            case _:
                return tuple(steps)
        node = parent
    return None


def _imports_in(tree: ast.AST) -> Iterator[tuple[str, int, str | None, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                yield each.name, 0, None, each.asname or each.name.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield node.module or "", node.level, each.name, each.asname or each.name
