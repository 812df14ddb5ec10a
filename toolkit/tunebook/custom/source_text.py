"""The text of a user's function, and what it says apart from its layout."""

import __future__

import ast
import copy
import dis
import inspect
import linecache
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from tunebook.custom.blame import cell_sources

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Definition:
    text: str
    syntax: str  # the same whatever the comments, the docstring, the quotes and the line breaks
    class_text: str | None  # of the class that it is a method of


def definition(code: CodeType) -> Definition | None:
    """Returns None if the text is not at hand, as for `exec`, or if the function has been edited in
    its file since that was imported."""
    return _definition(id(code), code)


@lru_cache(maxsize=1024)  # by identity, so the answer outlasts a later edit of the file
def _definition(_: int, code: CodeType) -> Definition | None:
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    entry: tuple[Any, ...] = linecache.cache.get(code.co_filename, ())
    is_cell = len(entry) == 4 and entry[1] is None  # which has no file to be edited
    if not is_cell:
        texts = _timed_cells() if code.co_filename.startswith("<timed ") else [text]
        twins = ((text, twin) for text in texts if (twin := _twin_in(text, code)))
        text, code = next(twins, ("", code))
    try:
        functions = _functions(text).get(code.co_firstlineno, [])
    except (SyntaxError, ValueError):
        return None
    matching = [(node, owner) for node, owner in functions if _is_source_of(node, code)]
    if not matching:
        return None
    node, owner = matching[-1]  # of lambdas within one another, the innermost
    return Definition(_segment(text, node), _syntax(node), _segment(text, owner) if owner else None)


_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


def _timed_cells() -> Iterator[str]:
    """Yields the text of each cell under %%time, the latest first. IPython keeps that only as the
    argument of a call."""
    for _, _, lines, _ in reversed(cell_sources().values()):
        if lines and lines[0].startswith("get_ipython().run_cell_magic('time',"):
            with suppress(SyntaxError, ValueError):
                *_, body = ast.literal_eval(lines[0].partition("run_cell_magic")[2])
                yield body.lstrip("\n")


def _twin_in(text: str, code: CodeType) -> CodeType | None:
    """Returns the function in a text that does just what this one does, on whichever lines."""
    with suppress(SyntaxError, ValueError):
        compiled = _compiled(text, code.co_flags & _LAZY_ANNOTATIONS)
        if code in compiled:
            return code
        named = [other for other in compiled if other.co_name == code.co_name]
        twins = [other for other in named if _bytecode(other) == _bytecode(code)]
        return twins[0] if len(twins) == 1 else None
    return None


@lru_cache(maxsize=16)
def _compiled(text: str, flags: int) -> frozenset[CodeType]:
    with warnings.catch_warnings(action="ignore"):  # which its import has given already
        return frozenset(nested(compile(text, "", "exec", flags, dont_inherit=True)))


@lru_cache(maxsize=16)
def _functions(text: str) -> dict[int, list[tuple[_Function, ast.ClassDef | None]]]:
    """Returns each function with its class, if it is a method, by its first line."""
    found: dict[int, list[tuple[_Function, ast.ClassDef | None]]] = {}
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, _Function):
                owner = parent if isinstance(parent, ast.ClassDef) else None
                found.setdefault(_first_line(node), []).append((node, owner))
    return found


def _first_line(node: _Function | ast.ClassDef) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _is_source_of(node: _Function, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = [
        (line, column)
        for line, last_line, column, last_column in code.co_positions()
        if line and column is not None and (line, column) != (last_line, last_column)
    ]
    return code.co_name == "<lambda>" and all(start <= place <= end for place in places)


def _segment(text: str, node: _Function | ast.ClassDef) -> str:
    if isinstance(node, ast.Lambda):
        return ast.get_source_segment(text, node) or ""
    return textwrap.dedent("\n".join(text.split("\n")[_first_line(node) - 1 : node.end_lineno]))


def _syntax(node: _Function) -> str:
    node = copy.deepcopy(node)
    for inner in ast.walk(node):
        if isinstance(inner, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(inner):
            del inner.body[0]
    return ast.dump(node)


def meaning(code: CodeType) -> object:
    """Returns what a function says: its syntax, or without its text, its instructions."""
    if found := definition(code):
        return found.syntax
    return _bytecode(code)


def _bytecode(code: CodeType) -> list[list[tuple[str, object]]]:
    return [_instructions(inner) for inner in nested(code)]


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    """A line break may add an instruction that does nothing, and so move each jump's target. And a
    module's function is called in another way if its import was compiled along with the call."""
    every = list(dis.get_instructions(code))
    steps = [step for step in every if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL")]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if step.opcode in dis.hasconst:
            return None if inspect.iscode(step.argval) else [type(step.argval), step.argval]
        return step.argval if step.opcode in dis.hasname else step.arg

    return [(step.opname.replace("METHOD", "ATTR"), argument(step)) for step in steps]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from nested(constant)
