"""Injects faults at named points of a call."""

import threading

from torch import nn

from add_package.execution.stage_runner import StageRunner
from support import client, conv, kill, master_key, randn, wait_until


def before(monkeypatch, owner, name, fault, when=lambda *args: True):
    """Fires `fault` once, before a method of the master. The list says whether it has."""
    original, fired = getattr(owner, name), []

    def method(*args):
        if not fired and when(*args):
            fired.append(fault())
        return original(*args)

    monkeypatch.setattr(owner, name, method)
    return fired


def at_phase(monkeypatch, phase, fault):
    return before(
        monkeypatch, StageRunner, "run", fault, lambda runner, number, *_: number == phase
    )


def kill_all(cluster):
    for worker in cluster.workers():
        kill(worker.pid)


def slow_work():
    """Tiles that take long enough to be caught running."""
    return nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 32, 5), conv(32, 2)), randn(8, 3, 96, 96)


def when_a_job_is_leased(cluster, action):
    """Calls `action(worker)` from another thread. The list says whether it has."""
    server, fired = client(cluster._address), []
    workers = {worker.id.encode(): worker for worker in cluster.workers()}

    def watch():
        lease = wait_until(lambda: server.hvals(master_key(cluster, "leases")))[0]
        fired.append(True)
        action(workers[lease[:16]])

    threading.Thread(target=watch, daemon=True).start()
    return fired
