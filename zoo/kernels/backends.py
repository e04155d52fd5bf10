"""The back ends by name. Each is a module, imported on first use, that fits `Backend`."""

from typing import Protocol

from torch import Tensor

from zoo.kernels.call import Call, Operands, Ranking, Step

KERNELS = {
    "triton": "the zoo's flash attention and MoBA kernels, for NVIDIA GPUs",
    "xformers": "xformers' memory-efficient attention, for GPUs",
    "torch": "PyTorch's fused attention, on CPU and GPU",
    "reference": "the plain specification: quadratic in memory, for tests",
}
_LEAST_SCALE = 1e-6


class Backend(Protocol):
    """What a back end provides. Call it through `run` and `run_step`, which keep scales positive.

    One whose kernels depend on a call's size also has `tunings(call)`. That gives context
    managers which force each of them in turn, for the check at first use.
    """

    def decline(self, call: Call) -> str | None:
        """Why this back end cannot serve the call, or None if it can."""

    def top_blocks(self, x: Ranking) -> Tensor:
        """`Blocks.numbers` in int32, best block first. Of blocks that tie, the earliest wins."""

    def attend(self, x: Operands) -> tuple[Tensor, Tensor | None]:
        """`[B, T, H, v_dim]` and, at least if it `needs_lse`, `[B, T, H]`: both differentiable."""

    def decode(self, x: Step) -> tuple[Tensor, Tensor]:
        """`[B, H, v_dim]` and the log-sum-exp `[B, H]`: zeros and minus infinity without keys."""


def backend(name: str) -> Backend:
    # Import statements, because torch.compile traces these and not importlib.
    if name == "triton":
        from zoo.kernels import triton_backend

        return triton_backend
    if name == "xformers":
        from zoo.kernels import xformers_backend

        return xformers_backend
    if name == "torch":
        from zoo.kernels import torch_backend

        return torch_backend
    from zoo.kernels import reference

    return reference


def run(name: str, x: Operands) -> tuple[Tensor, Tensor | None]:
    """Attend on one back end. The log-sum-exp comes only if it is needed."""
    out, lse = backend(name).attend(_with_positive_scale(x))
    return out, lse if x.needs_lse else None


def run_step(name: str, x: Step) -> tuple[Tensor, Tensor]:
    """Decode on one back end."""
    return backend(name).decode(_with_positive_scale(x))


def _with_positive_scale[Tensors: (Operands, Step)](x: Tensors) -> Tensors:
    """Fused kernels mask scores and take their max before scaling, which needs a scale above 0."""
    return x if x.scale >= _LEAST_SCALE else x._replace(q=x.q * x.scale, scale=1.0)
