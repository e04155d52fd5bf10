"""The delta rule's back ends by name. Each is a module that fits `Backend`."""

from typing import Protocol

from torch import Tensor

from zoo.kernels.delta import fla_backend, reference, torch_backend
from zoo.kernels.delta.call import Call, Operands


class Backend(Protocol):
    def decline(self, call: Call) -> str | None:
        """Why this back end cannot serve the call, or None if it can."""

    def scan(self, x: Operands) -> tuple[Tensor, Tensor]:
        """The outputs `[B, T, H, V]` and the last state: both differentiable."""


BACKENDS: dict[str, Backend] = {"fla": fla_backend, "torch": torch_backend, "reference": reference}
