"""Reads from a class's bytecode which attributes some of its methods assign and test."""

import dis
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

# The value of an assignment that is not a constant.
UNKNOWN = object()


class Assignments(NamedTuple):
    """What some methods do, together with the methods and helper functions that they call."""

    # Every attribute and global that they mention.
    names: set[str]
    # For each function, the attributes that it assigns, each with its first value.
    by_function: list[dict[str, Any]]
    # The attributes that they put an item into, as in `self.files[path] = file`.
    filled: set[str]
    # The attributes that a condition reads, as in `if not self.is_open`.
    tested: set[str]


def assignments_of(kind: type, methods: Iterable[str]) -> Assignments:
    found, seen = Assignments(set(), [], set(), set()), set()
    pending = deque(member for name in methods for member in _definitions(kind, name))
    while pending:
        if (member := pending.popleft()) in seen:
            continue
        seen.add(member)
        if isinstance(member, functools.cached_property):
            found.by_function.append({str(member.attrname): UNKNOWN})
            member = member.func
        function: Any = member.fget if isinstance(member, property) else member
        if not isinstance(function := inspect.unwrap(function), types.FunctionType):
            continue
        instructions = list(dis.get_instructions(function))
        found.names.update(function.__code__.co_names)
        found.by_function.append(_assigned(instructions))
        found.filled.update(_filled(instructions))
        found.tested.update(_tested(instructions))
        for name in function.__code__.co_names:
            pending += _definitions(kind, name)
            helper = function.__globals__.get(name)
            if isinstance(helper, types.FunctionType) and helper.__module__ == function.__module__:
                pending.append(helper)
    return found


def _definitions(kind: type, name: str) -> Iterator[Any]:
    """Those of the base classes count too, because of `super()`."""
    for base in kind.__mro__:
        member = vars(base).get(name)
        if isinstance(member, types.FunctionType | property | functools.cached_property):
            yield member


def _assigned(instructions: list[dis.Instruction]) -> dict[str, Any]:
    """Follows constants through `self.a = self.b = None` and `self.a, self.b = None, -1`."""
    assigned, stack = dict[str, Any](), list[Any]()
    for step in instructions:
        name, value = step.opname, step.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(value)
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF")):
            stack += [UNKNOWN] * (len(value) if isinstance(value, tuple) else 1)
        elif name == "COPY" and len(stack) >= value:
            stack.append(stack[-value])
        elif name == "SWAP":
            stack = [UNKNOWN] * (value - len(stack)) + stack
            stack[-1], stack[-value] = stack[-value], stack[-1]
        elif name == "UNPACK_SEQUENCE" and stack and isinstance(stack[-1], tuple):
            stack += reversed(stack.pop())
        elif name == "STORE_ATTR":
            assigned.setdefault(value, stack[-2] if len(stack) > 1 else UNKNOWN)
            del stack[-2:]
        elif name != "EXTENDED_ARG":
            stack.clear()
    return assigned


def _filled(instructions: list[dis.Instruction]) -> set[str]:
    """`self.files` begins at the same place in the source as `self.files[path]`."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    stores = {
        start(s) for s in instructions if s.opname == "STORE_SUBSCR" or s.argval == "setdefault"
    }
    # It may also be filled under another name, after `files = self.files`.
    return {
        step.argval
        for step, following in pairwise(instructions)
        if step.opname == "LOAD_ATTR"
        and (start(step) in stores or (stores and following.opname.startswith("STORE_FAST")))
    }


def _tested(instructions: list[dis.Instruction]) -> set[str]:
    """Strings count too, because of `hasattr(self, "file")`."""
    tested, read = set[str](), set[str]()
    for step in instructions:
        if step.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(step.argval, str):
            read.add(step.argval)
        elif "JUMP" in step.opname and "_IF_" in step.opname:
            tested |= read
        if step.opname.startswith(("STORE_", "POP_", "JUMP_", "RETURN_", "FOR_ITER")):
            read.clear()
    return tested
