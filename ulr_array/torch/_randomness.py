"""Replaying torch's random numbers, so that dropout repeats itself in a second pass."""

from collections.abc import Callable
from typing import Any

import torch


def remember_randomness(device: Any) -> Callable[[], None]:
    """Returns a function that puts the generators of the CPU and `device` back as they are now."""
    on_host = torch.get_rng_state()
    module = None if device.type == "cpu" else torch.get_device_module(device)
    on_device = module.get_rng_state(device) if module else None

    def restore() -> None:
        torch.set_rng_state(on_host)
        if module:
            module.set_rng_state(on_device, device)

    return restore
