"""Times a graph that stays on the master, so that the workers are judged by its real time."""

import time
from collections import deque
from collections.abc import Iterable

import torch

from add_package.planning.plan import Placement, Plan
from add_package.tiling import cost


class MasterTimer:
    """Times a local plan's longest segment from now on, forward and backward."""

    def __init__(self, plan: Plan, placement: Placement, device: torch.device) -> None:
        self._plan, self._placement, self._device = plan, placement, device
        self._forward, self._started = 0.0, self._now()
        # What stands in the plan's timings for this call, until its backward pass has been timed.
        self._estimates: list[tuple[deque[float], float]] = []

    def note_forward(
        self, outputs: Iterable[torch.Tensor], weights: Iterable[torch.Tensor]
    ) -> None:
        """Ends the forward pass, which stands for both until the backward pass has been timed."""
        self._forward = self._now() - self._started
        effort = cost.effort(self._placement.segment.program, cost.CPU_PLAIN)
        self._estimates = self._note(self._forward * effort.total / max(effort.forward, 1))
        # Autograd runs the newest nodes first, so it reaches those of the weights last.
        ends = [output.grad_fn for output in outputs if output.grad_fn]
        first = next((weight.grad_fn for weight in weights if weight.grad_fn), None)
        if first and ends:
            self._started = 0
            for end in ends:
                end.register_prehook(self._begin_backward)
            first.register_prehook(self._end_backward)

    def _begin_backward(self, _: object) -> None:
        """Counts from the first output that is reached. A BatchNorm's moments are outputs too."""
        self._started = self._started or self._now()

    def _end_backward(self, _: object) -> None:
        if self._started and self._estimates:
            for timings, estimate in self._estimates:
                if estimate in timings:  # Later calls may have pushed it out.
                    timings.remove(estimate)
            self._estimates = []
            self._note(self._forward + self._now() - self._started)

    def _note(self, seconds: float) -> list[tuple[deque[float], float]]:
        """Enters a call's time, and returns each figure with the timings that it has joined."""
        plan, ratio = self._plan, seconds / max(self._placement.seconds, 1e-12)
        figures = [
            (plan.calibration.local, ratio * plan.basis.local_factor),
            (plan.record.local, ratio * plan.local_seconds),
        ]
        for timings, figure in figures:
            timings.append(figure)
        return figures

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()
