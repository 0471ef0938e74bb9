"""Notices work that no worker can take, and says when it is time to fail it."""

import logging
from collections.abc import Iterator

from add_package.broker.address import Address
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import TILES, Needs, served
from add_package.broker.outage import Outage, configured_wait
from add_package.broker.roster import Worker
from add_package.errors import NoWorkers

log = logging.getLogger(__name__)


def other_version(name: str, protocol: int) -> str:
    """Returns the message about a worker or a host that runs another version of this package."""
    return (
        f"{name} speaks protocol {protocol}, and this program {PROTOCOL}: it runs another version "
        "of add_package. Install the same version on both, or run `add-package down` and then `up`."
    )


class Availability:
    def __init__(self, address: Address) -> None:
        self._address, self._wait = address, configured_wait()
        self._outages: dict[str, Outage] = {}
        self._ever_served = {TILES}
        self._warned_of: set[str] = set()

    def hopeless(self, lanes: set[str], everyone: list[Worker]) -> Iterator[tuple[str, NoWorkers]]:
        """Called with the lanes that have work, after each heartbeat."""
        workers = [w for w in everyone if w.protocol == PROTOCOL and not w.failure]
        for worker in everyone:
            if workers and worker.protocol != PROTOCOL and worker.host not in self._warned_of:
                self._warned_of.add(worker.host)
                log.warning("%s", other_version(worker.host, worker.protocol))
        staffed = {lane for w in workers for lane in served(w.python, w.device, w.is_relief)}
        self._ever_served |= staffed
        is_starting = not all(worker.ready for worker in workers)
        unstaffed = set() if is_starting else lanes - staffed
        self._outages = {lane: self._outages.get(lane) or Outage(self._wait) for lane in unstaffed}
        for lane, outage in self._outages.items():
            error = self._explain(lane, workers, everyone)
            # Waiting is for workers that may come back.
            if (workers and lane not in self._ever_served) or outage.is_hopeless(error):
                yield lane, error

    def _explain(self, lane: str, workers: list[Worker], everyone: list[Worker]) -> NoWorkers:
        if not workers:
            by_host = {w.host: w.failure or other_version(w.name, w.protocol) for w in everyone}
            advice = " ".join(by_host.values())
            advice = advice or "Start some with init_compute.py, or use ap.local()."
            return NoWorkers(f"The cluster at {self._address} has no live worker. {advice}")
        needs = Needs.of(lane)
        able = [worker for worker in workers if not needs.gpu or worker.device != "cpu"]
        if not able:
            return NoWorkers(
                "A task has gpu=True, and no live worker has a GPU. "
                "`add-package doctor` says why; or leave gpu=True out."
            )
        versions = ", ".join(sorted({f"{w.host} has Python {w.python}" for w in able}))
        return NoWorkers(
            f"A function or class travels as the bytecode of Python {needs.python}, and "
            f"{versions}. Use one version everywhere (`up --python`), or define it at the top of "
            "a module beside your script, which travels as source."
        )
