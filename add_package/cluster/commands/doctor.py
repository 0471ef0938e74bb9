"""`doctor`: goes through each host, and says what to do about whatever fails.

A host that is not running is started for the occasion, exactly as `up` would start it.
"""

import contextlib
from dataclasses import replace
from functools import partial

from add_package.broker import hosts, roster
from add_package.broker.availability import other_version
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.broker.master_queue import MasterQueue
from add_package.cluster.commands.host_launch import ProgressListener
from add_package.cluster.commands.parallel import in_parallel
from add_package.cluster.commands.speed_check import Finding as Finding
from add_package.cluster.commands.speed_check import check_speed
from add_package.cluster.commands.status import survey
from add_package.cluster.commands.up import Startup
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.remote.session import centers_torch
from add_package.cluster.remote.ssh_call import visit
from add_package.errors import Error


def check_up(wishes: UpOptions, audience: ProgressListener) -> list[Finding]:
    # Starting a lost host would end workers that may only be asleep.
    with Startup(replace(wishes, revive=False), audience) as startup:
        outcome = startup.outcome
        with contextlib.closing(RedisConnection(outcome.state.address, timeout=8)) as link:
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
                    findings += check_speed(master, host, own)
                audience.progress(host.name, "checked")
    if not (workers or outcome.failures or lost):
        findings.append(Finding("cluster", "workers", "failed", "There are none. Name some hosts."))
    return findings + [Finding("cluster", "note", "warning", note) for note in outcome.notes]


def _check_ssh(
    name: str, startup: Startup, audience: ProgressListener, findings: list[Finding]
) -> None:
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
