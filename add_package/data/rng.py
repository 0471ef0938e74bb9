"""Pickles random generators without their state, so that no two copies draw the same numbers.

A generator travels as its type, its attributes and the number of its stream. Generators in equal
states get the same number, and so the same seed in any one copy: a data set may rotate an image by
one of them and its mask by the other. A process's global generator travels as that name.
"""

import contextlib
import contextvars
import hashlib
import pickle
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from numpy.random import BitGenerator, Generator, RandomState


class _Unpickling(NamedTuple):
    """The seed of the open `seeded` block, and the generators that it has made."""

    seed: int
    made: list[Any]


_unpickling: contextvars.ContextVar[_Unpickling] = contextvars.ContextVar("unpickling")


def derive_seed(*parts: int) -> int:
    """Returns a seed of 62 bits. Seeds from different parts are unrelated."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


def peek_seed() -> int:
    """Returns a seed that follows from PyTorch's global generator, and leaves that as it is."""
    return derive_seed(zlib.crc32(torch.get_rng_state().numpy().tobytes()))


def seed_globals(seed: int) -> None:
    """Seeds the global generators of PyTorch, Python and NumPy, as a DataLoader's process does."""
    torch.manual_seed(seed)
    random.seed(seed)
    # It is the same algorithm as Python's, so the same seed could give the same numbers.
    numpy.random.seed(numpy.random.SeedSequence(seed).generate_state(4))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[list[Any]]:
    """Seeds the generators that are unpickled inside the block, and gives the list of them."""
    unpickling = _Unpickling(seed, [])
    token = _unpickling.set(unpickling)
    try:
        yield unpickling.made
    finally:
        _unpickling.reset(token)


def get_state(generator: Any) -> Any:
    """Returns the state of a generator of Python, NumPy or PyTorch."""
    if isinstance(generator, BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Restores what `get_state` returned."""
    if isinstance(generator, BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class RngStreams:
    """Numbers the generators of one pickle."""

    def __init__(self, earlier: "RngStreams | None" = None) -> None:
        """A generator that now equals one of the `earlier` pickle gets that one's number."""
        self._generators: list[tuple[Any, int]] = []
        self._earlier = (
            {id(g): (_state_key(g), n) for g, n in earlier._generators} if earlier else {}
        )
        self._numbers = dict(self._earlier.values())
        self._next: int = earlier._next if earlier else 0
        self._first = self._next

    @property
    def follows_earlier(self) -> bool:
        """Whether a generator shares its stream with one of the earlier pickle."""
        return any(number < self._first for _, number in self._generators)

    def reduce(self, item: Any) -> Any:
        """Returns what `__reduce__` would for a generator, else NotImplemented."""
        kind = type(item)
        if not issubclass(kind, _KINDS):
            return NotImplemented
        for index, generator in enumerate(_globals()):
            if item is generator:
                return _global, (index,)
        attributes = getattr(item, "__dict__", {})
        if isinstance(item, random.SystemRandom):
            return kind.__new__, (kind,), attributes, None, None, _fill
        if isinstance(item, Generator | RandomState):
            return _wrapper, (kind, _bit_generator(item)), attributes, None, None, _fill
        number = self._number(item)
        if isinstance(item, random.Random):
            return kind.__new__, (kind,), (attributes, number), None, None, _fill_python
        if isinstance(item, BitGenerator):
            return _numpy_bits, (kind, number), attributes, None, None, _fill
        return _torch, (kind, item.device.type, number), attributes, None, None, _fill

    def _number(self, generator: Any) -> int:
        """Returns the number of a generator's stream."""
        # One generator in both pickles becomes two, which must not repeat each other's numbers.
        key: object = id(generator) if id(generator) in self._earlier else _state_key(generator)
        if key not in self._numbers:
            self._numbers[key], self._next = self._next, self._next + 1
        self._generators.append((generator, self._numbers[key]))
        return self._numbers[key]


_KINDS = (random.Random, RandomState, Generator, BitGenerator, torch.Generator)


def _state_key(generator: Any) -> object:
    """Returns a key that is equal for generators which would draw the same numbers."""
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        state = state.numpy().tobytes()
    elif isinstance(generator, BitGenerator):  # A subclass puts its own name there.
        state = state | {"bit_generator": _native_base(type(generator)).__name__}
    return hashlib.sha256(pickle.dumps(state)).digest()


def _globals() -> tuple[Any, ...]:
    """Returns this process's global generators, in an order that every process shares."""
    numpys = numpy.random.rand.__self__  # type: ignore[attr-defined]
    pythons = random.random.__self__  # type: ignore[attr-defined]
    return pythons, numpys, _bit_generator(numpys), torch.default_generator


def _global(index: int) -> Any:
    return _globals()[index]


def _bit_generator(wrapper: Any) -> BitGenerator:
    return wrapper.bit_generator if isinstance(wrapper, Generator) else wrapper._bit_generator


def _native_base(kind: Any) -> Any:
    """Returns the library's own class. A subclass's `__init__` may take any arguments."""
    return next(
        base
        for base in kind.__mro__
        if issubclass(base, _KINDS)
        and "__init__" in vars(base)
        and not isinstance(base.__init__, types.FunctionType)
    )


def seed_of_stream(number: int) -> int:
    """Returns the seed for a generator that is being unpickled inside `seeded`."""
    return derive_seed(_unpickling.get().seed, number)


def _seed_for(generator: Any, number: int) -> int:
    _unpickling.get().made.append(generator)
    return seed_of_stream(number)


def _wrapper(kind: Any, bits: BitGenerator) -> Any:
    """Rebuilds a NumPy `Generator` or `RandomState` around its bit generator."""
    made = kind.__new__(kind)
    _native_base(kind).__init__(made, bits)
    return made


def _numpy_bits(kind: Any, number: int) -> BitGenerator:
    made = kind.__new__(kind)
    _native_base(kind).__init__(made, _seed_for(made, number))
    return made


def _torch(kind: Any, device: str, number: int) -> torch.Generator:
    made = torch.Generator.__new__(kind, device)  # type: ignore[call-arg]
    return made.manual_seed(_seed_for(made, number))


def _fill(generator: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(generator).update(attributes)


def _fill_python(generator: random.Random, state: tuple[dict[str, Any], int]) -> None:
    """Restores the attributes before it seeds, because a subclass's own `seed` may read them."""
    _fill(generator, state[0])
    generator.seed(_seed_for(generator, state[1]))
