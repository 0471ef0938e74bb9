"""Puts the outputs of a run together from their parts, on the devices where they belong."""

import torch

from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Region, slices
from add_package.wire.tensors import memory_order

Devices = dict[int, torch.device]


class Outputs:
    """Assembles a run's outputs.

    Each has its given `strides` or else its parts' layout, and by default is on the CPU.
    """

    def __init__(self, strides: dict[int, Shape], tensors: Tensors, devices: Devices) -> None:
        """`tensors` are the outputs that exist already."""
        self._strides, self.tensors, self._devices = strides, tensors, devices

    def put(self, value: int, node: Node, region: Region, part: torch.Tensor) -> None:
        """Writes one part. It goes to a GPU as it is, which changes the layout far sooner."""
        if value in self._devices:
            part = part.to(self._devices[value])
        if value not in self.tensors:
            self.tensors[value] = allocate(node, part, self._strides.get(value))
        self.tensors[value][slices(region)] = part.to(node.dtype)


def allocate(node: Node, like: torch.Tensor, strides: Shape | None = None) -> torch.Tensor:
    """Returns room for a whole value beside `like`, with these strides or else in its layout."""
    if strides is None:
        order = memory_order(like)
        return torch.empty_permuted(node.shape, order, dtype=node.dtype, device=like.device)
    return torch.empty_strided(node.shape, strides, dtype=node.dtype, device=like.device)
