"""What a task can know about where it runs."""

from typing import TYPE_CHECKING

from add_package.errors import Error

if TYPE_CHECKING:
    import torch

# Set in a worker's process, and only there.
workers_device: "torch.device | None" = None


def device() -> "torch.device":
    """In a task, its worker's device. Elsewhere, this computer's first GPU, or else its CPU."""
    import torch

    from add_package.worker.devices import find_hardware

    return workers_device or torch.device([*find_hardware().gpus, "cpu"][0])


def refuse_in_task() -> None:
    if workers_device:
        raise Error(
            "A task cannot use the cluster: if every worker waited for other work, none would be "
            "left to do it. Return to the script, and submit from there."
        )
