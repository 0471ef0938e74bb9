"""Ray actors, one per host, each holding the model and given the tuned tiles as it becomes free."""

from functools import partial

import ray
import torch
from ray.util import ActorPool

from add_package.bench.workloads import WORKS, Forward, in_tuned_tiles


@ray.remote(num_cpus=1)
class Holder:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)
        self._model = WORKS[name].model().to(memory_format=torch.channels_last)

    @torch.no_grad()
    def run(self, index, tile):
        return index, self._model(torch.tensor(tile)).contiguous().numpy()


def on_actors(name: str) -> Forward:
    # Each twice, so that its next tile travels while it computes.
    pool = ActorPool([Holder.remote(name) for _ in range(3)] * 2)

    def compute(tiles: list[torch.Tensor]) -> list[torch.Tensor]:
        calls = [(index, tile.contiguous().numpy()) for index, tile in enumerate(tiles)]
        results = dict(pool.map_unordered(lambda actor, call: actor.run.remote(*call), calls))
        return [torch.tensor(results[index]) for index in range(len(tiles))]

    return partial(in_tuned_tiles, compute)
