"""Reads and restores random generators. PyTorch has one for the CPU, and one for each GPU."""

import random
from collections.abc import Callable

import numpy as np
import torch

from add_package.worker.devices.memory import has_used

_CPU = torch.device("cpu")


def _torch_states() -> dict[torch.device, torch.Tensor]:
    """Returns each generator's state. It wakes no GPU that this process has not used."""
    states = {_CPU: torch.get_rng_state()}
    if accelerator := torch.accelerator.current_accelerator():
        module = torch.get_device_module(accelerator)
        count = module.device_count() if getattr(module, "is_initialized", lambda: True)() else 0
        gpus = filter(has_used, (torch.device(accelerator.type, index) for index in range(count)))
        states |= {gpu: module.get_rng_state(gpu) for gpu in gpus}
    return states


def save_generators() -> Callable[[], None]:
    """Returns a function that undoes all later draws from Python, NumPy and PyTorch."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), _torch_states()

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for device, state in of_torch.items():
            if device == _CPU:
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    return restore


def generator_states() -> list[bytes]:
    """Returns the states of PyTorch's generators in a form that can be compared."""
    return [state.numpy().tobytes() for state in _torch_states().values()]
