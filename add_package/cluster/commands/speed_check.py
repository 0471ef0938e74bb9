"""The part of `doctor` that times a host's link and its workers."""

from functools import partial
from typing import NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.data_plane.server import PORTS
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error
from add_package.worker.probe import measure_link, probe

_SLOW_MBIT = 50
_PROBE_SECONDS = 30
_BLOCKED = (
    "it cannot reach port {} of the center, so large values go through Redis, which is slower. "
    f"Allow Python in the center's firewall, or open TCP ports {PORTS[0]} to {PORTS[-1]} there."
)


class Finding(NamedTuple):
    host: str
    check: str
    # "ok", "warning" or "failed".
    verdict: str
    text: str


def check_speed(
    master: MasterQueue,
    host: hosts.Host,
    workers: list[roster.Worker],
    links: dict[str, dict[str, float]],
) -> list[Finding]:
    """Returns what real probes find of a host's link, and of a convolution on each worker.

    It enters the link's figures in `links`.
    """
    findings, found = [], partial(Finding, host.name)
    for worker in workers:
        outcome = probe(master, [worker.id], _PROBE_SECONDS, computes=True).get(worker.id)
        if outcome is None or isinstance(outcome, Error):
            busy = f"{worker.name} is busy or hangs. Try again when it is idle, or run down and up."
            findings.append(found("convolution", "failed", str(outcome or busy)))
            continue
        if worker is workers[0] and (link := measure_link(master, worker.id, _PROBE_SECONDS)):
            speed = link.bytes_per_second * 8 / 1e6
            links[host.name] = {"mbit_per_second": speed, "round_trip_ms": link.latency * 1e3}
            advice = ". A cable or a nearer router would help most." if speed < _SLOW_MBIT else ""
            text = f"{host.link}, {speed:.0f} Mbit/s{advice}"
            findings.append(found("link", "warning" if advice else "ok", text))
            if (server := master.data_server) and worker.id in server.unreached:
                findings.append(
                    found("data port", "warning", _BLOCKED.format(server.endpoint.port))
                )
        text = f"right on {worker.name} ({worker.device}), at {outcome.result.gflops:.0f} GFLOP/s"
        findings.append(found("convolution", "ok", text))
    return findings
