"""Starts a process that cannot outlive this one, even if it is stopped or holds its GIL."""

import ctypes
import functools
import struct
import subprocess
import sys
from typing import Any


def start_child(module: str) -> subprocess.Popen[bytes]:
    """Runs a module in a new interpreter, with pipes to its standard input and output.

    It is never a fork, which Windows lacks and CUDA does not survive. It stays in the worker's
    process group, which the supervisor kills after the worker. Windows has a job object instead.
    """
    command = [sys.executable, "-P", "-m", module]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if sys.platform == "win32":
        _join_job(process.pid)
    return process


if sys.platform == "win32":
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x0101

    def _checked(result: Any) -> Any:
        """Returns the result of a call to Windows, or raises the error that it stands for."""
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    @functools.cache
    def _job() -> wintypes.HANDLE:
        """Returns a job object whose processes Windows kills when this process ends."""
        job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, with only its LimitFlags set.
        limits = struct.pack("<16xI124x", _KILL_ON_JOB_CLOSE)
        _checked(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits)))
        return job

    def _join_job(pid: int) -> None:
        """Puts a process into that job object."""
        handle = wintypes.HANDLE(
            _checked(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        )
        try:
            _checked(_kernel.AssignProcessToJobObject(_job(), handle))
        finally:
            _kernel.CloseHandle(handle)
