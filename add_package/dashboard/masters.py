"""Tracks the masters that use the cluster, or lately did: their runs, queues and errors.

The page calls a master a program, because that is what its user started.
"""

from dataclasses import asdict
from typing import Any

from add_package.broker.master_status import MAX_ERRORS, MasterStatus, RunStatus
from add_package.broker.watcher import ClusterSnapshot

# How many programs stay on the page after they have gone.
_MAX_DEPARTED = 4


class MasterTracker:
    """Builds the fields `programs`, `queue` and `errors` of the page's state from snapshots."""

    def __init__(self) -> None:
        # These two go by master id. The second has the worker of each job that is claimed.
        self._statuses: dict[str, MasterStatus] = {}
        self._holders: dict[str, list[str]] = {}
        # The time of the latest snapshot.
        self._time = 0.0

    def update(self, snapshot: ClusterSnapshot) -> None:
        self._time, self._holders = snapshot.time, snapshot.holders
        self._statuses |= {status.master: status for status in snapshot.statuses}
        departed = self._departed()
        worth_showing = [status for status in departed if status.runs or status.errors]
        for status in departed:
            if status not in worth_showing[:_MAX_DEPARTED]:
                del self._statuses[status.master]

    def _connected(self) -> list[MasterStatus]:
        return [s for s in self._statuses.values() if self._state(s) == "connected"]

    def _departed(self) -> list[MasterStatus]:
        """Returns those that have left or are lost, the latest first."""
        departed = (s for s in self._statuses.values() if self._state(s) != "connected")
        return sorted(departed, key=lambda status: -status.time)

    def _state(self, status: MasterStatus) -> str:
        if status.has_left:
            return "left"
        return "connected" if status.master in self._holders else "lost"

    def name(self, master: str) -> str:
        return self._statuses[master].program if master in self._statuses else "A program"

    def programs(self) -> list[dict[str, Any]]:
        """Describes each program that has runs, the connected ones first."""
        return [
            {
                "program": status.program,
                "state": (state := self._state(status)),
                "exception": status.exception,
                "minutes_ago": minutes(self._time - status.time),
                "runs": [_describe_run(run, state, status.exception) for run in status.runs],
            }
            for status in (*self._connected(), *self._departed())
            if status.runs
        ]

    def queue(self) -> list[dict[str, Any]]:
        """Counts the jobs of each live master. A worker runs one, and holds any others ahead."""
        return [
            {
                "program": status.program,
                "waiting": max(status.unanswered - len(holders), 0),
                "running": len(set(holders)),
                "ahead": len(holders) - len(set(holders)),
                "done": status.done,
                "failed": status.failed,
                "per_second": status.per_second,
            }
            for status in self._connected()
            for holders in [self._holders[status.master]]
        ]

    def errors(self) -> list[dict[str, Any]]:
        """Describes the last few errors, the latest first."""
        aged = [
            (self._time - status.time + error.seconds_ago, status, error)
            for status in self._statuses.values()
            for error in status.errors
        ]
        return [
            {
                "text": f"{error.origin}: {error.message}",
                "traceback": "" if error.traceback == error.message else error.traceback,
                "program": status.program,
                "minutes_ago": minutes(age),
            }
            for age, status, error in sorted(aged, key=lambda item: item[0])[:MAX_ERRORS]
        ]


def _describe_run(run: RunStatus, program_state: str, exception: str) -> dict[str, Any]:
    """Describes a run, in a state that also tells what became of its program.

    One that was going on when its program went is "cancelled", or "lost" with the program. One that
    had finished before its program died is "partial", since it may be one epoch or task of a loop.
    """
    described = asdict(run)
    if run.state == "running" and program_state != "connected":
        state = "cancelled" if program_state == "left" else "lost"
        described |= {"state": state, "seconds_left": None, "seconds_left_in_all": None}
    elif run.state == "finished" and (program_state == "lost" or exception):
        described["state"] = "partial"
    return described


def minutes(seconds: float) -> int:
    """Returns an age in whole minutes."""
    return max(int(seconds) // 60, 0)
