"""A profiler with fixed answers, which pins the plan. See the fixture `pin_plan`."""

import math

from add_package.planning.profiler import Profiler


class FixedProfiler(Profiler):
    """Measures nothing, learns nothing, and races no tile.

    `workers` has each worker's FLOP/s, by the last digit of its name, and `master` the master's.
    `room` is the master's free memory.
    `force` is "local" or "spread", for `split="auto"`. Any other figure replaces that field of
    every `WorkerProfile`.
    """

    def __init__(
        self,
        transport,
        *,
        workers=None,
        master=None,
        room=None,
        force=None,
        share_a_list=True,
        **figures,
    ):
        super().__init__(transport)
        self._workers, self._room, self._figures = workers, room, figures
        self._master = 1e-3 if force == "spread" else master
        self._force, self._share_a_list = force, share_a_list

    def profiles(self):
        profiles = [profile._replace(**self._figures) for profile in super().profiles()]
        if not self._workers:
            return profiles
        return [p._replace(flops=self._workers[int(p.name[-1])]) for p in profiles]

    def probe(self, again=False):
        pass

    def note(self, timings):
        pass

    def master_flops(self, device, threads):
        return self._master or super().master_flops(device, threads)

    def master_memory(self, device):
        return self._room or super().master_memory(device)

    def is_trivial(self, effort):
        return self._force == "local" if self._force else super().is_trivial(effort)

    def recording_seconds(self, nodes, weight_bytes):
        return 0.0 if self._force else super().recording_seconds(nodes, weight_bytes)

    def are_alike(self, seconds):
        return self._share_a_list and super().are_alike(seconds)

    def straggler_seconds(self, profiles, weight_bytes):
        return math.inf
