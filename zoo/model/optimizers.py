"""AdamW, Muon, and the learning rate as a pure function of the step."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.errors import ZooError, require_positive
from zoo.model.transformer import Transformer
from zoo.model.weights import is_sharded, laid_out_as


@dataclass(frozen=True)
class Optimization:
    """The optimiser and its schedule.

    Args:
        name: `muon` orthogonalises the updates of the blocks' matrices, with AdamW for the rest.
        lr: Peak learning rate. Muon's updates are scaled to suit the same rates as AdamW's.
        betas: AdamW's decay rates.
        momentum: Muon's momentum.
        weight_decay: Applies to matrices and tables, not to gains.
        warmup: Steps of linear warm-up, or a share of the run if below 1.
        decay: How the rate falls.
        final_lr: The last step's rate, as a share of the peak.
        cooldown: Hold the peak, and fall only in this many last steps, or this share of the run
            if below 1. Such a run can be extended from before its decay.
    """

    name: Literal["adamw", "muon"] = "adamw"
    lr: float = 2e-3
    betas: tuple[float, float] = (0.8, 0.95)
    momentum: float = 0.85
    weight_decay: float = 0.1
    warmup: float = 0.2
    decay: Literal["cosine", "linear"] = "linear"
    final_lr: float = 0.1
    cooldown: float | None = None

    def __post_init__(self) -> None:
        require_positive(**{"optimizer.lr": self.lr, "optimizer.cooldown": self.cooldown})
        if self.name not in ("adamw", "muon") or self.decay not in ("cosine", "linear"):
            raise ZooError("optimizer.name is adamw or muon, and optimizer.decay cosine or linear.")
        if not all(0 <= beta < 1 for beta in (*self.betas, self.momentum)):
            raise ZooError("optimizer.betas and optimizer.momentum must be from 0 to below 1.")
        if min(self.weight_decay, self.warmup) < 0 or not 0 <= self.final_lr <= 1:
            raise ZooError(
                "optimizer.weight_decay and optimizer.warmup cannot be negative, and "
                "optimizer.final_lr is a share of the peak, from 0 to 1."
            )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"betas": list(self.betas)}

    def warmup_steps(self, steps: int) -> int:
        return _in_steps(self.warmup, steps)

    def steps_before_decay(self, steps: int) -> int:
        """With a cooldown, these first steps are the same in any longer run."""
        held = 0 if self.cooldown is None else steps - max(1, _in_steps(self.cooldown, steps))
        return max(held, self.warmup_steps(steps) + (self.cooldown is None))

    def lr_at(self, step: int, steps: int) -> float:
        """The rate for a step, counted from 0, in a run of `steps`."""
        if step < (warmup := self.warmup_steps(steps)):
            return self.lr * (step + 1) / warmup
        before = self.steps_before_decay(steps)
        done = min(1, max(0, step + 1 - before) / max(1, steps - before))
        left = (1 + math.cos(math.pi * done)) / 2 if self.decay == "cosine" else 1 - done
        return self.lr * (self.final_lr + (1 - self.final_lr) * left)

    def build(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> torch.optim.AdamW:
        """For a transformer, or a module that has one as `model`. Muon iterates in `dtype`."""
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        tables |= {m.head_weight for m in model.modules() if isinstance(m, Transformer)}
        roles = defaultdict(list)
        for name, p in model.named_parameters():
            role = "vector" if p.dim() < 2 else "table" if p in tables else "matrix"
            roles[role].append((name.removeprefix("model."), p))
        groups = [{"params": roles[role], "role": role} for role in ("matrix", "table", "vector")]
        optimizer = (
            Muon(groups, dtype) if self.name == "muon" else torch.optim.AdamW(groups, fused=True)
        )
        # Otherwise the fused step would unscale float16 gradients itself, too late to clip them.
        optimizer._step_supports_amp_scaling = False
        optimizer.register_load_state_dict_pre_hook(_moments_by_name)
        self.prepare(optimizer, 0, 1)
        return optimizer

    def prepare(self, optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
        """Set every hyperparameter for a step."""
        for group in optimizer.param_groups:
            group["lr"] = self.lr_at(step, steps)
            group["betas"], group["momentum"] = tuple(self.betas), self.momentum
            group["weight_decay"] = 0.0 if group["role"] == "vector" else self.weight_decay


def clip(params: list[Tensor], most: float | None, by: str = "norm") -> Tensor:
    """Clip the gradients by `norm` or by `value`, and give the norm that they had."""
    grads = [p.grad for p in params if p.grad is not None]
    if grads[0].dtype.itemsize < 4:  # or the norm would have three digits
        grads = [torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads]
    norm: Any = nn.utils.get_total_norm(grads, foreach=True)
    most = max(most or 0, 0)
    if most and by == "value":
        for grad in (p.grad for p in params if p.grad is not None):
            grad.clamp_(-most, most)
    elif most:
        nn.utils.clip_grads_with_norm_(params, most, norm, foreach=True)
    return norm.full_tensor() if is_sharded(norm) else norm


def _in_steps(setting: float, steps: int) -> int:
    return round(setting * steps if setting < 1 else setting)


def _moments_by_name(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Give each weight its saved state, whatever the order or the sharding was."""

    def named(groups: list[dict[str, Any]]) -> dict[str, Any]:
        return {n: p for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)}

    if any("param_names" not in group for group in saved["param_groups"]):
        raise ZooError("The checkpoint is from another optimiser. Use it as model.init_from.")
    own = optimizer.state_dict()["param_groups"]
    places, weights, state = named(own), named(optimizer.param_groups), {}
    for name, old in named(saved["param_groups"]).items():
        if moments := saved["state"].get(old):
            state[places[name]] = {
                key: value.clone() if key == "step" else laid_out_as(weights[name], value).clone()
                for key, value in moments.items()
            }
    stored = {group.get("role"): group for group in saved["param_groups"]}
    layout = "params", "param_names"
    groups = [g | stored.get(g["role"], {}) | {key: g[key] for key in layout} for g in own]
    return {"state": state, "param_groups": groups}


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the `matrix` group, and AdamW for the others.

    Every update is scaled to the RMS of 0.2 that is typical of AdamW (Liu et al., arXiv
    2502.16982), so no matrix learns faster for being fused, split, tall or thin. PyTorch's own
    Muon takes neither stacks of matrices nor other parameters, and iterates on one at a time.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, fused=True)
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if group["role"] == "matrix":
                alike = defaultdict(list)
                for p in group["params"]:
                    if p.grad is not None:
                        alike[p.shape].append(p)
                for same in alike.values():
                    at_once = max(1, 2**26 // same[0].numel())
                    for first in range(0, len(same), at_once):
                        self._update(same[first : first + at_once], group)
        super().step()
        return loss

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
        directions = []
        for p in params:
            if not self.state[p]:
                self.state[p].update(step=torch.zeros(()), velocity=torch.zeros_like(p))
            velocity = self.state[p]["velocity"].lerp_(p.grad, 1 - group["momentum"])
            directions.append(p.grad.lerp_(velocity, group["momentum"]))  # Nesterov's look-ahead
            p.grad = None  # AdamW skips parameters without a gradient
        for p, update in zip(params, self._orthogonalised(directions), strict=True):
            p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _orthogonalised(self, directions: list[Any]) -> list[Tensor]:
        first = directions[0]
        # A shard of a matrix cannot be orthogonalised alone.
        whole = [d.full_tensor() for d in directions] if is_sharded(first) else directions
        return [laid_out_as(first, each) for each in orthogonalise(torch.stack(whole), self.dtype)]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Even out each matrix's singular values by Newton-Schulz steps, and set its RMS to 0.2."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = (matrices.mT if tall else matrices).flatten(0, -3)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    x = x.to(matrices.dtype)
    x *= 0.2 * x[0].numel() ** 0.5 / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    return (x.mT if tall else x).reshape(matrices.shape)
