"""`doctor`: goes through each host, and says what to do about whatever fails.

A host that is not running is started for the occasion, exactly as `up` would start it.
"""

import contextlib
import os
import queue
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.jobs import PROBE, Job, Result
from add_package.broker.keys import PROTOCOL
from add_package.broker.link import Link
from add_package.broker.master_queue import MasterQueue
from add_package.broker.staffing import other_version
from add_package.cluster.launch import Audience
from add_package.cluster.parallel import in_parallel
from add_package.cluster.remote.session import centers_torch
from add_package.cluster.startup import Startup
from add_package.cluster.survey import survey
from add_package.cluster.visit import visit
from add_package.cluster.wishes import Wishes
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


def check_up(wishes: Wishes, audience: Audience) -> list[Finding]:
    # Starting a lost host would end workers that may only be asleep.
    with Startup(replace(wishes, revive=False), audience) as startup:
        outcome = startup.outcome
        with contextlib.closing(Link(outcome.state.address, timeout=8)) as link:
            live, workers = hosts.read(link), [w for w in roster.read(link) if w.ready]
        findings = [
            Finding(name, "start", "failed", text) for name, text in outcome.failures.items()
        ]
        live = [host for host in live if host.name not in outcome.failures]
        lost = survey(outcome.state.address, outcome.state.members)["lost"]
        findings += [Finding(name, "workers", "failed", why) for name, why in lost.items()]
        names = {*outcome.state.members, *startup.joined} - outcome.failures.keys()
        in_parallel(partial(_check_ssh, name, startup, audience, findings) for name in names)
        with contextlib.closing(MasterQueue(outcome.state.address)) as master:
            for host in live:
                audience.progress(host.name, "measuring")
                own = [worker for worker in workers if worker.host == host.name]
                findings += _describe(host, own)
                if host.protocol == PROTOCOL:
                    findings += _measure(master, host, own)
                audience.progress(host.name, "checked")
    if not (workers or outcome.failures or lost):
        findings.append(Finding("cluster", "workers", "failed", "There are none. Name some hosts."))
    return findings + [Finding("cluster", "note", "warning", note) for note in outcome.notes]


def _check_ssh(name: str, startup: Startup, audience: Audience, findings: list[Finding]) -> None:
    try:
        if name not in startup.joined:
            visit(name, startup.outcome.state.members[name], audience, "look")
        findings.append(Finding(name, "SSH", "ok", "logged in"))
    except Error as error:
        findings.append(Finding(name, "SSH", "failed", str(error)))


def _describe(host: hosts.Host, workers: list[roster.Worker]) -> list[Finding]:
    found = partial(Finding, host.name)
    findings = [found("Python", "ok", f"{host.python} on {host.system}")]
    if host.failure:
        return [*findings, found("torch", "failed", host.failure)]
    if not workers:
        return findings
    findings.append(found("torch", "ok", host.torch))
    gpus = sorted({worker.device for worker in workers} - {"cpu"})
    findings += [found("GPU", "warning", warning) for warning in host.warnings]
    if not host.warnings:
        findings.append(found("GPU", "ok", ", ".join(gpus) or "none, so it computes on the CPU"))
    if host.protocol != PROTOCOL:
        findings.append(found("versions", "failed", other_version("It", host.protocol)))
    elif centers_torch() and host.torch.split(".")[:2] != centers_torch().split(".")[:2]:
        text = f"The center has torch {centers_torch()}. Both work, but may round differently."
        findings.append(found("versions", "warning", text))
    else:
        findings.append(found("versions", "ok", f"add_package {host.add_package}"))
    return findings


def _measure(master: MasterQueue, host: hosts.Host, workers: list[roster.Worker]) -> list[Finding]:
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
