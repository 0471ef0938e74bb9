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
    # The attributes that they assign, each with its first value. A caller's wins over a callee's.
    assigned: dict[str, Any]
    # The attributes that they put an item into, as in `self.files[path] = file`.
    filled: set[str]
    # The attributes that a condition reads, as in `if not self.is_open`.
    tested: set[str]


def assignments_of(kind: type, methods: Iterable[str]) -> Assignments:
    """Returns what the named methods of `kind` do. It follows their calls breadth first."""
    found, seen = Assignments(set(), {}, set(), set()), set()
    pending = deque(member for name in methods for member in _definitions(kind, name))
    while pending:
        if (member := pending.popleft()) in seen:
            continue
        seen.add(member)
        if isinstance(member, functools.cached_property):
            found.assigned.setdefault(str(member.attrname), UNKNOWN)
            member = member.func
        function: Any = member.fget if isinstance(member, property) else member
        if not isinstance(function := inspect.unwrap(function), types.FunctionType):
            continue
        instructions = list(dis.get_instructions(function))
        found.names.update(function.__code__.co_names)
        _add_assigned(instructions, found.assigned)
        found.filled.update(_filled(instructions))
        found.tested.update(_tested(instructions))
        for name in function.__code__.co_names:
            pending += _definitions(kind, name)
            helper = function.__globals__.get(name)
            if isinstance(helper, types.FunctionType) and helper.__module__ == function.__module__:
                pending.append(helper)
    return found


def _definitions(kind: type, name: str) -> Iterator[Any]:
    """Yields a method's definitions, also those of base classes, because of `super()`."""
    for base in kind.__mro__:
        member = vars(base).get(name)
        if isinstance(member, types.FunctionType | property | functools.cached_property):
            yield member


def _add_assigned(instructions: list[dis.Instruction], assigned: dict[str, Any]) -> None:
    """Notes the attributes that a function assigns, unless they are known already.

    It follows constants through `self.a = self.b = None` and `self.a, self.b = None, -1`.
    """
    stack: list[Any] = []
    for op in instructions:
        name, value = op.opname, op.argval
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


def _filled(instructions: list[dis.Instruction]) -> set[str]:
    """Returns the attributes that a function stores an item in.

    It finds them by position: `self.files` begins where `self.files[path]` does in the source.
    """

    def start(op: dis.Instruction) -> object:
        return op.positions and (op.positions.lineno, op.positions.col_offset)

    stores = {
        start(op) for op in instructions if op.opname == "STORE_SUBSCR" or op.argval == "setdefault"
    }
    # It may also be filled under another name, after `files = self.files`.
    return {
        op.argval
        for op, following in pairwise(instructions)
        if op.opname == "LOAD_ATTR"
        and (start(op) in stores or (stores and following.opname.startswith("STORE_FAST")))
    }


def _tested(instructions: list[dis.Instruction]) -> set[str]:
    """Returns the attributes that a condition reads, also by name: `hasattr(self, "file")`."""
    tested, read = set[str](), set[str]()
    for op in instructions:
        if op.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(op.argval, str):
            read.add(op.argval)
        elif "JUMP" in op.opname and "_IF_" in op.opname:
            tested |= read
        if op.opname.startswith(("STORE_", "POP_", "JUMP_", "RETURN_", "FOR_ITER")):
            read.clear()
    return tested
