"""Lets a rule call PyTorch's own function on a part, with the user's own arguments.

The function travels as a name that `FUNCTIONS` must know, so a job can call nothing else.
"""

from collections.abc import Sequence
from typing import Any

import torch

from add_package.tiling.capture import FUNCTIONS, Call, NoRule, Operand

_OPERAND = "operand"


def function_name(call: Call) -> str:
    """Returns the name under which `FUNCTIONS` knows the call's function."""
    function = call.signature.function
    return next(name for name, known in FUNCTIONS.items() if known is function)


def describe(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Operand], tuple[Any, ...]]:
    """Returns the operands of a call, and the attribute from which `invoke` repeats it."""
    if name not in FUNCTIONS or kwargs.get("out") is not None:
        raise NoRule("there is no rule for these arguments")
    operands: list[Operand] = []

    def mark(value: Any) -> Any:
        if isinstance(value, Operand):
            operands.append(value)
            return _OPERAND, len(operands) - 1
        if repr(value) == "-0.0":
            raise NoRule("an argument is negative zero")  # Equal to 0.0 in a cache's key.
        return value

    marked = [mark(value) for value in args]
    return operands, (name, marked, [(key, mark(value)) for key, value in kwargs.items()])


def arguments_of(
    described: tuple[Any, ...], tensors: Sequence[torch.Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments of a call that `describe` has described, with these tensors."""
    _, args, kwargs = described

    def fill(value: Any) -> Any:
        return tensors[value[1]] if isinstance(value, tuple) and value[:1] == (_OPERAND,) else value

    return list(map(fill, args)), {key: fill(value) for key, value in kwargs}


def invoke(described: tuple[Any, ...], tensors: Sequence[torch.Tensor]) -> Any:
    """Repeats a call that `describe` has described, on these tensors."""
    args, kwargs = arguments_of(described, tensors)
    return FUNCTIONS[described[0]](*args, **kwargs)
