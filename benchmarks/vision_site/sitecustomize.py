"""Lets torchvision be imported beside a build of torch for which its compiled ops do not load.

The tests and the benchmarks put this folder on PYTHONPATH, so that their workers get it too. Where
the ops load, it does nothing.
"""

import sys


def suppress_overlaps(boxes, scores, threshold):
    """Greedy non-maximum suppression, which the two-stage detectors need in training too."""
    from torchvision.ops import box_iou

    order = scores.argsort(descending=True)
    overlaps, kept = (box_iou(boxes[order], boxes[order]) > threshold).cpu().numpy(), []
    is_out = overlaps.any(0) & False
    for index in range(len(order)):
        if not is_out[index]:
            kept.append(index)
            is_out |= overlaps[index]
    return order[kept]


class MissingOps:
    """Declares the ops just before the module that describes them is imported."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torchvision._meta_registrations":
            import torch

            for op in () if hasattr(torch.ops.torchvision, "nms") else ("nms", "qnms"):
                schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
                torch.library.define(f"torchvision::{op}", schema)
                torch.library.impl(f"torchvision::{op}", "cpu", suppress_overlaps)
                sys.modules["torchvision.extension"]._assert_has_ops = lambda: None
        # Without its ops, torchvision would compile its RoIAlign in Python, which takes a minute.
        if name == "torchvision.ops.poolers" and (
            module := sys.modules.get("torchvision.ops.roi_align")
        ):
            module._roi_align = getattr(module._roi_align, "__wrapped__", module._roi_align)


sys.meta_path.insert(0, MissingOps)
