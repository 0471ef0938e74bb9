"""Starts and ends the recording of a call, and knows which recorder is active in each thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from add_package import torch_compat
from add_package.interrupts import interruptible
from add_package.recording.call import RecordedCall
from add_package.recording.deferred import real_class, settled
from add_package.recording.recorder import Recorder, tensors_in

_active = threading.local()
_recorders: set[Recorder] = set()


@contextlib.contextmanager
def recording(context: RecordedCall, arguments: Any) -> Iterator[Recorder]:
    """Within this, the workers compute whatever has a rule. At its end, all values are real.

    It must be entered and left from a function that is shielded from interrupts.
    """
    outer = _own_recorder()
    with context.report._timing(), contextlib.ExitStack() as stack:
        if outer:
            outer.flush()
            stack.enter_context(outer.standing_by())
        recorder = _active.recorder = Recorder(context)
        _recorders.add(recorder)
        stack.callback(_recorders.discard, recorder)
        stack.callback(setattr, _active, "recorder", outer)
        recorder.mark(tensors_in(arguments, deep=True))
        with torch_compat.intercepting(_Interceptor()), recorder:
            yield recorder
        recorder.flush()
        with recorder.standing_by():
            recorder.recomputation.arm()


def run_recorded(
    context: RecordedCall, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with recording(context, (args, kwargs)) as recorder:
        result = interruptible(function, *args, **kwargs)
    if recorder.left_stand_ins:
        result = settled(result)
    if outer := _own_recorder():
        outer.mark(tensors_in(result, deep=True))
    return result


def active_recorder() -> Recorder:
    return _active.recorder


def _own_recorder() -> Recorder | None:
    """None in a thread that the model started, or in one that has nothing to do with it."""
    return getattr(_active, "recorder", None)


class _Interceptor:
    """Hands the calls that bypass PyTorch's modes to the recorder of the thread that makes them."""

    def opaque_call(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (recorder := _own_recorder()):
            return call(*settled(args), **settled(kwargs))
        if recorder.is_standing_by:
            return call(*args, **kwargs)
        return recorder.run_opaque(name, call, args, kwargs)

    def flush(self) -> None:
        """A thread without a recorder may have been started by any model that is being recorded."""
        own = _own_recorder()
        for recorder in [own] if own else list(_recorders):
            if not recorder.is_standing_by:
                recorder.flush()

    def as_subclass(self, original: Callable[..., Any], tensor: Any, kind: type) -> Any:
        recorder, kind = _own_recorder(), real_class(kind)
        if not recorder or recorder.is_standing_by:
            return original(settled(tensor), kind)
        return recorder.as_subclass(original, tensor, kind)

    def skips_compiling(self, may_skip: bool) -> bool:
        if not (recorder := _own_recorder()):
            self.flush()
            return False
        return not recorder.is_standing_by and recorder.skips_compiling(may_skip)
