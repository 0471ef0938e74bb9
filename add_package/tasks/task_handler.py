"""Task jobs: a pickled function, called with pickled arguments.

Everything is unpickled anew for each task, so what one task does to its function, its arguments
or a stored value, no other sees.
"""

import contextlib
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from add_package import system
from add_package.broker.lanes import PYTHON
from add_package.broker.worker_queue import Claim
from add_package.errors import CannotTravel, WorkerError
from add_package.storage import files
from add_package.storage.host_cache import HostCache
from add_package.storage.memory_cache import MemoryCache
from add_package.tasks.child_processes import Inheritance
from add_package.tasks.importer import Importer
from add_package.tasks.process_state import ProcessState
from add_package.wire import pickling
from add_package.wire.blob import Blob, Ref
from add_package.wire.reducers import rebuild_exception
from add_package.worker.handler import Compute, Fetch, Finish, Sweepable

_CACHE_BYTES = 64 << 20
_TRACEBACK_CHARACTERS = 50_000


class TaskJobs:
    def __init__(self, name: str, host_cache: HostCache) -> None:
        self._name, self._host_cache = name, host_cache
        self._cache = MemoryCache(_CACHE_BYTES, outlives_masters=False)
        self.process_state = ProcessState()
        self.caches: list[Sweepable] = [self._cache, self.process_state]

    def prepare(self, claim: Claim, fetch: Fetch) -> Compute:
        body = claim.body
        blobs: dict[Ref | str, memoryview] = {**fetch(Ref(*ref) for ref in body["own"])}  # type: ignore[dict-item]
        if isinstance(file := body["arguments"], str):
            blobs[file] = (files.mapped if system.DELETES_OPEN_FILES else files.read)(Path(file))
        for ref in (Ref(*ref) for ref in body["stored"]):
            blobs[ref] = self._stored(claim.master, ref, fetch)
        return partial(self._run, claim, self.modules_of(claim, fetch), blobs)

    def modules_of(self, claim: Claim, fetch: Fetch) -> Importer:
        bundle = Ref(*claim.body["modules"])
        if not (modules := self._cache.get((bundle.digest, claim.master), claim.master)):
            modules = Importer(self._host_cache.fetch(claim.master, fetch, [bundle])[bundle])
            self._cache.put((bundle.digest, claim.master), claim.master, modules, 0)
        return modules

    def _stored(self, master: str, ref: Ref, fetch: Fetch) -> memoryview:
        if ref.size >= files.MIN_BYTES:
            return self._host_cache.fetch(master, fetch, [ref])[ref]
        if not (data := self._cache.get((ref.digest, None), master)):
            data = fetch([ref])[ref]
            self._cache.put((ref.digest, None), master, data, ref.size)
        return memoryview(bytearray(data))

    def _run(self, claim: Claim, modules: Importer, blobs: dict[Ref | str, memoryview]) -> Finish:
        body = {}
        with self.process_state.of_master(modules, claim.body["dtype"]):
            try:
                inheritance = Inheritance(modules, claim.body["dtype"])
                with inheritance.collecting():
                    call, (args, kwargs) = self._load(
                        [claim.body["function"], claim.body["arguments"]], blobs
                    )
                with inheritance:
                    reply = self._dump(call(*args, **kwargs))
            except BaseException as error:
                body["traceback"] = _describe(error)
                reply = _dump_error(error)
        if reply.has_bytecode:
            body["python"] = PYTHON
        if claim.body["spool"] and reply.size >= files.MIN_BYTES:
            file = Path(claim.body["spool"], f"{claim.job_id}.{claim.token}.result")
            if files.write(file, reply.buffers):
                return lambda: ({**body, "file": str(file)}, None)
        # The next task may start, and change the result, while it is being sent. A large one is
        # not worth a copy: if it does change, it misses its digest and the task runs again.
        payload = reply.snapshot() if reply.size < 4 << 20 else Blob(reply.buffers)
        assert payload.ref  # Hashed now.
        return lambda: (body, payload)

    def _load(self, refs: list[Ref | str], blobs: dict[Ref | str, memoryview]) -> list[Any]:
        values: dict[Ref | str, Any] = {}

        def load(ref: Ref | str) -> Any:
            if ref not in values:
                values[ref] = pickling.loads(blobs[ref], load)
            return values[ref]

        try:
            return [load(ref) for ref in refs]
        except ModuleNotFoundError as error:
            error.msg += f" on worker {self._name}. Install it there, with {sys.executable} -m pip."
            error.args = (error.msg,)
            raise
        except Exception as error:
            raise CannotTravel(
                f"Worker {self._name} cannot unpickle a task: {error!r}. "
                "Check that it has the same versions of the task's libraries."
            ) from error
        finally:
            values.clear()  # `load` refers to itself, and would keep them until a collection.
            blobs.clear()

    def _dump(self, result: object) -> pickling.Pickled:
        try:
            return pickling.dumps(result, is_reply=True)
        except Exception as error:
            raise CannotTravel(
                f"A task's result, of type {type(result).__qualname__}, cannot be pickled on "
                f"{self._name}: {error}. Return plain data instead."
            ) from error


def _describe(error: BaseException) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return text[-_TRACEBACK_CHARACTERS:].encode(errors="replace").decode()


def _dump_error(error: BaseException) -> pickling.Pickled:
    """With its attributes; failing that, with its type; failing that, as text."""
    with contextlib.suppress(Exception):
        return pickling.dumps(error, is_reply=True)
    with contextlib.suppress(Exception):
        return pickling.dumps(rebuild_exception(type(error), [str(error)]), is_reply=True)
    return pickling.dumps(WorkerError(f"A task raised a {type(error).__qualname__}."))
