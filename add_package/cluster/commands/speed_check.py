"""The part of `doctor` that times a host's link and its workers."""

import contextlib
import os
import queue
from typing import Any, NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.jobs import PROBE, Job, Result
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error
from add_package.wire.blob import Blob

_SLOW_MBIT = 50


_PROBE_SECONDS = 30


class Finding(NamedTuple):
    host: str
    check: str
    # "ok", "warning" or "failed".
    verdict: str
    text: str


def check_speed(
    master: MasterQueue, host: hosts.Host, workers: list[roster.Worker]
) -> list[Finding]:
    findings = []
    for worker in workers:
        size = 256 << 10
        try:
            body = _probe(master, worker, size)
            if worker is workers[0] and body["download_seconds"] < 0.5:
                size = min(int(size / body["download_seconds"] / 2), 16 << 20)
                body = _probe(master, worker, size)
        except Error as error:
            findings.append(Finding(host.name, "convolution", "failed", str(error)))
            continue
        if worker is workers[0]:
            speed = size * 8 / body["download_seconds"] / 1e6
            advice = ". A cable or a nearer router would help most." if speed < _SLOW_MBIT else ""
            text = f"{host.link}, {speed:.0f} Mbit/s{advice}"
            findings.append(Finding(host.name, "link", "warning" if advice else "ok", text))
        text = f"right on {worker.name} ({worker.device}), at {body['gflops']:.0f} GFLOP/s"
        findings.append(Finding(host.name, "convolution", "ok", text))
    return findings


def _probe(master: MasterQueue, worker: roster.Worker, size: int) -> dict[str, Any]:
    answers: queue.SimpleQueue[Result | Error] = queue.SimpleQueue()
    ballast = Blob([os.urandom(size)])
    job = Job(
        PROBE,
        {"ballast": ballast.ref, "compute": True},
        lambda _, answer: answers.put(answer),
        [ballast],
        pin=worker.id,
    )
    master.submit(job)
    with contextlib.suppress(queue.Empty):
        answer = answers.get(timeout=_PROBE_SECONDS)
        if isinstance(answer, Error):
            raise answer
        if answer.worker_id == worker.id:
            return answer.body
    master.cancel([job])
    raise Error(f"{worker.name} is busy or hangs. Try again when it is idle, or run down and up.")
