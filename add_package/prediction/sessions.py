"""What `predict` keeps from one call to the next: copies on the workers, and measured speeds."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from add_package.broker.submission import KeepAlive
from add_package.prediction.predict_policy import current_policy
from add_package.replication.data_payload import DataPayload
from add_package.replication.dealing import Retrial
from add_package.replication.file_supply import FileSupply
from add_package.replication.warning_log import WarningLog
from add_package.storage.disk_cache import Pieces

# Each copy holds a model on every worker's device. Two serve a loop over two data sets.
_KEPT_COPIES = 2
# The kinds of calls whose speeds are remembered.
_KEPT_HISTORIES = 64
# Workers that have lost twice in a row get another try after this many plain calls.
_RETRY_CALLS = 5


@dataclass
class History:
    """What earlier calls with the same function and the same kind of loader have shown."""

    # The plain loop's seconds for a batch, and whether the function changed nothing there.
    plain_seconds: float | None = None
    is_pure: bool = False
    # By each worker's name: its seconds for a batch, and when it is tried again if they are many.
    paces: dict[str, float] = field(default_factory=dict)
    retrials: dict[str, Retrial] = field(default_factory=lambda: defaultdict(Retrial))
    # The bytes of a batch's result, by which the next call sizes its first jobs.
    result_bytes: float | None = None
    may_use_channels_last: bool = True
    losses: int = 0
    _plain_calls: int = 0

    def note_pass(self, batch_seconds: float) -> None:
        """Records the speed of a pass that was spread, and was not held up by its reader."""
        has_lost = batch_seconds > current_policy().max_time_share * (self.plain_seconds or 0)
        self.losses = self.losses + 1 if has_lost else 0

    def objects(self) -> bool:
        """Says whether this call should be the plain loop, because the workers have been slower."""
        if self.losses < 2:
            return False
        self._plain_calls += 1
        return self._plain_calls % (_RETRY_CALLS + 1) > 0


@dataclass(eq=False)
class Session:
    """A copy on each worker, which lasts as long as this object. One call at a time uses it."""

    kind: object = None
    keep_alive: KeepAlive = field(default_factory=KeepAlive)
    data: DataPayload | None = None
    files: FileSupply | None = None
    tensors: Pieces | None = None


class Sessions:
    """The sessions and histories of one cluster."""

    def __init__(self) -> None:
        self.warnings = WarningLog("predict")
        self._idle: list[Session] = []
        self._histories: dict[object, History] = {}
        self._lock = threading.RLock()

    def history(self, kind: object) -> History:
        with self._lock:
            if len(self._histories) >= _KEPT_HISTORIES and kind not in self._histories:
                del self._histories[next(iter(self._histories))]
            return self._histories.setdefault(kind, History())

    @contextlib.contextmanager
    def borrowed(self, kind: object) -> Iterator[Session]:
        """Gives the session that last served such a call, or else a new or the oldest one."""
        with self._lock:
            alike = [session for session in self._idle if session.kind == kind]
            spare = self._idle[:1] if len(self._idle) >= _KEPT_COPIES else []
            session = next(iter(alike + spare), None) or Session()
            self._idle = [other for other in self._idle if other is not session]
        session.kind = kind
        try:
            yield session
        finally:
            with self._lock:
                self._idle = [*self._idle, session][-_KEPT_COPIES:]


_sessions: weakref.WeakKeyDictionary[object, Sessions] = weakref.WeakKeyDictionary()


def sessions_of(cluster: object) -> Sessions:
    """Returns the sessions of a master's queue, or of another system's executor."""
    return _sessions.setdefault(cluster, Sessions())
