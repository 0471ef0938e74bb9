"""DistributedDataParallel, and torch RPC with each convolution sent out and back.

As a program, it is the process on one of the two other hosts. The center tells it what to do.
"""

import os
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import rpc

from add_package.bench.workloads import WORKS, Forward
from emulated_hosts import ADDRESSES

_HOSTS = len(ADDRESSES)
_steps: dict[str, Callable[[], list[torch.Tensor]]] = {}
_models: dict[str, nn.Module] = {}


def join(rank: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="eth0", TP_SOCKET_IFNAME="eth0")
    url, patience = f"tcp://{ADDRESSES[0]}:2950{{}}", timedelta(hours=2)
    dist.init_process_group("gloo", url.format(0), patience, _HOSTS, rank)
    # Without these two, it would find that the hosts share memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=url.format(1), rpc_timeout=600, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=_HOSTS, rpc_backend_options=options)


def _step(name: str) -> list[torch.Tensor]:
    if name not in _steps:
        work, rank = WORKS[name], dist.get_rank()
        size = work.shape[0] // _HOSTS
        model = nn.parallel.DistributedDataParallel(work.model())
        _steps[name] = work.call(model, part=slice(rank * size, (rank + 1) * size))
    return _steps[name]()


def data_parallel_step(name: str) -> list[torch.Tensor]:
    dist.broadcast_object_list([name])
    return _step(name)


@torch.no_grad()
def _convolve(name: str, layer: str, x: torch.Tensor) -> torch.Tensor:
    if name not in _models:
        _models[name] = WORKS[name].model()
    return _models[name].get_submodule(layer)(x)


def per_layer(name: str) -> Forward:
    """The weights are in place. Each host gets a third of the batch."""

    def remote(layer: str) -> Forward:
        def forward(x: torch.Tensor) -> torch.Tensor:
            own, *others = x.chunk(_HOSTS)
            calls = [
                rpc.rpc_async(i, _convolve, (name, layer, p.clone()))
                for i, p in enumerate(others, 1)
            ]
            return torch.cat([_convolve(name, layer, own), *(call.wait() for call in calls)])

        return forward

    model = WORKS[name].model()
    for layer, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            module.forward = remote(layer)
    return model


def serve(rank: int) -> None:
    join(rank)
    while True:
        dist.broadcast_object_list(order := [None])
        _step(order[0])


if __name__ == "__main__":
    serve(int(sys.argv[1]))
