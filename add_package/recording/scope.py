"""Starts and ends the recording of a call, and knows which recorder is active in each thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from add_package import torch_compat
from add_package.interrupts import interruptible
from add_package.recording.call import RecordedCall
from add_package.recording.containers import tensors_in
from add_package.recording.deferred import real_class, settled
from add_package.recording.recorder import Recorder

_active = threading.local()
_recorders: set[Recorder] = set()


@contextlib.contextmanager
def recording(call: RecordedCall, arguments: Any) -> Iterator[Recorder]:
    """Records the ops within it, and computes those that are still pending at its end.

    It must be entered and left from a function that is shielded from interrupts.
    """
    outer = _thread_recorder()
    with call.report._timing(), contextlib.ExitStack() as stack:
        if outer:
            outer.flush()
            stack.enter_context(outer.standing_by())
        recorder = _active.recorder = Recorder(call)
        _recorders.add(recorder)
        stack.callback(_recorders.discard, recorder)
        stack.callback(setattr, _active, "recorder", outer)
        recorder.mark_activations(tensors_in(arguments, deep=True))
        with torch_compat.intercepting(_RecorderInterceptor()), recorder:
            yield recorder
        recorder.flush()
        with recorder.standing_by():
            recorder.recomputation.arm()


def run_recorded(call: RecordedCall, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` under a recorder, and returns its result with real tensors."""
    with recording(call, (args, kwargs)) as recorder:
        result = interruptible(function, *args, **kwargs)
    if recorder.left_stand_ins:
        result = settled(result)
    if outer := _thread_recorder():
        outer.mark_activations(tensors_in(result, deep=True))
    return result


def active_recorder() -> Recorder:
    """Returns this thread's recorder, from within a recorded call."""
    return _active.recorder


def _thread_recorder() -> Recorder | None:
    """Returns this thread's recorder. A thread that the model started has none."""
    return getattr(_active, "recorder", None)


class _RecorderInterceptor:
    """Hands the calls that bypass PyTorch's modes to the recorder of the thread that makes them."""

    def opaque_call(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (recorder := _thread_recorder()):
            return call(*settled(args), **settled(kwargs))
        if recorder.is_paused:
            return call(*args, **kwargs)
        return recorder.run_opaque(name, call, args, kwargs)

    def apply(self, function: type, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = _thread_recorder()
        if recorder and not recorder.is_paused and recorder.can_inline(function, args, kwargs):
            return recorder.inline(function, args, kwargs)
        return self.opaque_call(function.__name__, original, args, kwargs)

    def flush(self) -> None:
        """Flushes this thread's recorder, or else all: any model may have started this thread."""
        own = _thread_recorder()
        for recorder in [own] if own else list(_recorders):
            if not recorder.is_paused:
                recorder.flush()

    def as_subclass(self, original: Callable[..., Any], tensor: Any, kind: type) -> Any:
        recorder, kind = _thread_recorder(), real_class(kind)
        if not recorder or recorder.is_paused:
            return original(settled(tensor), kind)
        return recorder.as_subclass(original, tensor, kind)

    def skips_compiling(self, may_skip: bool) -> bool:
        if not (recorder := _thread_recorder()):
            self.flush()
            return False
        return not recorder.is_paused and recorder.skips_compiling(may_skip)
