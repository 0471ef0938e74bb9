"""Holds Ctrl-C back while PyTorch's state is half changed, and delivers it when that is over.

Python runs a signal's handler between any two bytecodes of the main thread. An exception there can
leave a mode on PyTorch's stack, or abort the process from a C++ destructor. So during a call, our
handler looks at the interrupted stack. The innermost frame that is `shielded` or `interruptible`
decides. Functions are known by their code, so marking one costs nothing when it runs.

Python also drops an exception that is raised in a callback of the garbage collector, of a weak
reference or the like. A Ctrl-C that is dropped so is held, and delivered again.
"""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

# Handlers of these often raise: for Ctrl-C, for a timeout, and to exit.
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGALRM", "SIGTERM") if hasattr(signal, n)]
# Once a signal has been held for this long, a second one goes through at once, so nothing hangs. A
# shorter time would let a quick double press break into shielded code.
_MAX_HOLD_SECONDS = 2.0

# The code of the shielded functions. The first is where PyTorch takes a mode off its stack, and
# puts it back.
_shielded = {torch.overrides.handle_torch_function.__code__}
# For each signal that is held back: when it came, and the call of its handler.
_held: dict[int, tuple[float, Callable[[], Any]]] = {}


def shielded(function: _F) -> _F:
    """Marks a function that no signal may interrupt, except within `interruptible`."""
    _shielded.add(function.__code__)
    return function


def interruptible(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the user's code, or a long piece of ours, from a shielded function."""
    deliver()
    return function(*args, **kwargs)


def deliver() -> None:
    """Runs the handlers of the signals that were held back. They may raise."""
    while _held and threading.current_thread() is threading.main_thread():
        number, (_, handler) = _held.popitem()
        _run_handler(number, handler)


@shielded
def guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` shielded, with our handlers in front of the program's own."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args, **kwargs)
    ours: dict[int, _DeferringHandler] = {}
    their_hook = sys.unraisablehook
    our_hook = partial(_hold_if_dropped, their_hook)
    try:
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _DeferringHandler):
                ours[number] = _DeferringHandler(handler)
                signal.signal(number, ours[number])
        if ours:
            sys.unraisablehook = our_hook
        return function(*args, **kwargs)
    finally:
        try:
            if sys.unraisablehook is our_hook:
                sys.unraisablehook = their_hook
            for number, wrapper in reversed(ours.items()):
                current: object = signal.getsignal(number)
                if current is wrapper:  # Unless the user's code has set another.
                    signal.signal(number, wrapper.original)
        finally:
            deliver()


class _DeferringHandler:
    """A signal handler that calls the program's own, unless shielded code is running."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since = _held[number][0] if number in _held else time.monotonic()
        if _is_shielded(frame) and time.monotonic() - since < _MAX_HOLD_SECONDS:
            _held[number] = since, partial(self.original, number, frame)
        else:
            _held.pop(number, None)
            _run_handler(number, partial(self.original, number, frame))


def _run_handler(number: int, handler: Callable[[], Any]) -> None:
    """Runs a signal's handler. This frame in a traceback tells which signal an exception is for."""
    handler()


@shielded
def _hold_if_dropped(their_hook: Callable[..., Any], dropped: "sys.UnraisableHookArgs") -> None:
    """Holds an exception that Python has dropped, if a signal's handler raised it."""
    for frame, _ in traceback.walk_tb(dropped.exc_traceback):
        if frame.f_code is _run_handler.__code__ and dropped.exc_value is not None:
            _held[frame.f_locals["number"]] = time.monotonic(), partial(_raise, dropped.exc_value)
            return
    their_hook(dropped)


def _raise(error: BaseException) -> NoReturn:
    raise error.with_traceback(None)


def _is_shielded(frame: FrameType | None) -> bool:
    """Returns whether a signal must wait, from the innermost marked frame of the stack.

    A handler that outlasts its call, because the user's code has put it back, holds nothing.
    """
    is_shielded = None
    while frame and frame.f_code is not guarded.__code__:
        if is_shielded is None and frame.f_code is interruptible.__code__:
            is_shielded = False
        elif is_shielded is None and (frame.f_code in _shielded or _is_finalizer(frame)):
            is_shielded = True
        frame = frame.f_back
    return frame is not None and is_shielded is not False


def _is_finalizer(frame: FrameType) -> bool:
    """Detects a finalizer, which an exception would leave with its clean-up half done."""
    module = frame.f_globals.get("__name__")
    return frame.f_code.co_name == "__del__" or module in ("weakref", "_weakrefset")
