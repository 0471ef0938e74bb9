"""`doctor`: goes through each host, and says what to do about whatever fails.

A host that is not running is started for the occasion, exactly as `up` would start it.
"""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.availability import version_mismatch
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.broker.master_queue import MasterQueue
from add_package.cluster.commands.parallel import for_each_host
from add_package.cluster.commands.parity_check import check_parity
from add_package.cluster.commands.speed_check import Finding, check_speed
from add_package.cluster.commands.status import status_report
from add_package.cluster.commands.up import ClusterLaunch
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.remote.session import call_host, center_torch
from add_package.cluster.ssh.prompts import ProgressListener


class Checkup(NamedTuple):
    """The findings, and the further facts for a bug report."""

    findings: list[Finding]
    hosts: list[hosts.Host]
    # By host, the figures of its link.
    links: dict[str, dict[str, float]]
    # Empty without the parity checks.
    devices: list[dict[str, Any]]
    redis_version: str | None
    # What no report may show.
    secrets: list[str]


def run_checks(options: UpOptions, listener: ProgressListener, *, parity: bool = False) -> Checkup:
    """Checks every host, and leaves nothing running that was not running before.

    With `parity`, each device also spends a minute on checking its arithmetic.
    """
    # Starting a lost host would end workers that may only be asleep.
    with ClusterLaunch(replace(options, restart_lost=False), listener) as launch:
        address, members, failures = launch.state.address, launch.state.members, launch.failures
        with contextlib.closing(RedisConnection(address, timeout=8)) as redis:
            live = [host for host in hosts.read(redis) if host.name not in failures]
            workers = [worker for worker in roster.read(redis) if worker.ready]
            server = redis.info("server")
        lost = status_report(address, members)["lost"]
        findings = [Finding(name, "start", "failed", text) for name, text in failures.items()]
        for name, why in lost.items():
            # One that joined by itself may have been taken away on purpose.
            verdict = "failed" if name in members else "warning"
            findings.append(Finding(name, "workers", verdict, why))

        names = {*members, *launch.joined} - failures.keys()
        untried = names - launch.joined.keys()
        refused = for_each_host(lambda n: call_host(n, members[n], listener, "inspect"), untried)
        findings += [Finding(name, "SSH", "ok", "logged in") for name in names - refused.keys()]
        findings += [Finding(name, "SSH", "failed", text) for name, text in refused.items()]

        links, devices = dict[str, dict[str, float]](), list[dict[str, Any]]()
        with contextlib.closing(MasterQueue(address)) as master:
            for host in live:
                listener.progress(host.name, "measuring")
                own = [worker for worker in workers if worker.host == host.name]
                findings += _check_software(host, own)
                if host.protocol == PROTOCOL:
                    findings += check_speed(master, host, own, links)
                listener.progress(host.name, "checking its arithmetic" if parity else "checked")
            if parity:
                found, devices = check_parity(
                    master, [w for w in workers if w.protocol == PROTOCOL]
                )
                findings += found
                for host in live:
                    listener.progress(host.name, "checked")
    if not (workers or failures or lost.keys() & members):
        findings.append(Finding("cluster", "workers", "failed", "There are none. Name some hosts."))
    blocks = system.firewall_blocks()
    findings += [Finding(system.host_name(), "firewall", "warning", text) for text in blocks]
    findings += [Finding("cluster", "note", "warning", note) for note in launch.notes]
    secrets = [address.password, address.key.hex(), launch.state.control_token]
    version = server.get("valkey_version") or server.get("redis_version")
    return Checkup(findings, live, links, devices, version, list(filter(None, secrets)))


def _check_software(host: hosts.Host, workers: list[roster.Worker]) -> list[Finding]:
    """Returns the findings on a host's Python, torch, GPUs and versions."""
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
        findings.append(found("versions", "failed", version_mismatch("It", host.protocol)))
    elif center_torch() and host.torch.split(".")[:2] != center_torch().split(".")[:2]:
        text = f"The center has torch {center_torch()}. Both work, but may round differently."
        findings.append(found("versions", "warning", text))
    else:
        findings.append(found("versions", "ok", f"add_package {host.add_package}"))
    return findings
