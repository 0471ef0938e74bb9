"""Finds the jobs that no worker can take, and says when it is time to fail them."""

import logging
from collections.abc import Iterator

from add_package.broker.address import Address
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import TILES, Needs, lanes_served
from add_package.broker.outage import Outage, configured_wait
from add_package.broker.roster import Worker
from add_package.errors import NoWorkers

log = logging.getLogger(__name__)

_START_WORKERS = "Start some with `add-package up`, or use ap.local()."


def version_mismatch(name: str, protocol: int) -> str:
    """Returns the message about a worker or a host that runs another version of this package."""
    return (
        f"{name} speaks protocol {protocol}, and this program {PROTOCOL}: it runs another version "
        "of add_package. Install the same version on both, or run `add-package down` and then `up`."
    )


class Availability:
    """Times how long each lane that has jobs has been without a worker."""

    def __init__(self, address: Address) -> None:
        self._address, self._wait = address, configured_wait()
        self._outages: dict[str, Outage] = {}
        self._ever_served = {TILES}
        self._warned_hosts: set[str] = set()

    def lanes_to_fail(
        self, lanes: set[str], workers: list[Worker], everyone: list[Worker]
    ) -> Iterator[tuple[str, NoWorkers]]:
        """Yields those of the busy `lanes` that have waited long enough, each with its error.

        It is called after each heartbeat. `everyone` has the usable `workers`, and also those that
        cannot start or speak another protocol.
        """
        for worker in everyone:
            if workers and worker.protocol != PROTOCOL and worker.host not in self._warned_hosts:
                self._warned_hosts.add(worker.host)
                log.warning("%s", version_mismatch(worker.host, worker.protocol))
        served = {lane for w in workers for lane in lanes_served(w.python, w.device, w.is_relief)}
        self._ever_served |= served
        is_starting = not all(worker.ready for worker in workers)
        unserved = set() if is_starting else lanes - served
        self._outages = {lane: self._outages.get(lane) or Outage(self._wait) for lane in unserved}
        for lane, outage in self._outages.items():
            error = self._explain(lane, workers, everyone)
            # A lane that no worker has ever served fails at once: nobody can come back to it.
            if (workers and lane not in self._ever_served) or outage.has_expired(error):
                yield lane, error

    def _explain(self, lane: str, workers: list[Worker], everyone: list[Worker]) -> NoWorkers:
        """Returns the error that says why no worker serves a lane, and what to do."""
        if not workers:
            causes = {w.host: w.failure or version_mismatch(w.name, w.protocol) for w in everyone}
            advice = " ".join(causes.values()) or _START_WORKERS
            return NoWorkers(f"The cluster at {self._address} has no live worker. {advice}")
        needs = Needs.of(lane)
        capable = [worker for worker in workers if not needs.gpu or worker.device != "cpu"]
        if not capable:
            return NoWorkers(
                "A task has gpu=True, and no live worker has a GPU. "
                "`add-package doctor` says why; or leave gpu=True out."
            )
        versions = ", ".join(sorted({f"{w.host} has Python {w.python}" for w in capable}))
        return NoWorkers(
            f"A function or class travels as the bytecode of Python {needs.python}, and "
            f"{versions}. Use one version everywhere (`up --python`), or define it at the top of "
            "a module beside your script, which travels as source."
        )
