"""The optimiser's settings, and the learning rate as a pure function of the step."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.attention.division import divisions
from zoo.errors import ZooError, require_positive
from zoo.model.muon import Muon
from zoo.model.network import Network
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
        by_head: Muon orthogonalises each head of the queries, keys and values on its own. False
            takes each matrix as one, which handicaps latent designs.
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
    by_head: bool = True

    def __post_init__(self) -> None:
        require_positive(**{"optimizer.lr": self.lr, "optimizer.cooldown": self.cooldown})
        if self.name not in ("adamw", "muon") or self.decay not in ("cosine", "linear"):
            raise ZooError("optimizer.name is adamw or muon, and optimizer.decay cosine or linear.")
        if not isinstance(self.by_head, bool):
            raise ZooError(f"optimizer.by_head is true or false, not {self.by_head!r}.")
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
        if self.cooldown is None:
            return self.warmup_steps(steps) + 1
        return max(steps - max(1, _in_steps(self.cooldown, steps)), self.warmup_steps(steps))

    def lr_at(self, step: int, steps: int) -> float:
        """The rate for a step, counted from 0, in a run of `steps`."""
        if step < (warmup := self.warmup_steps(steps)):
            return self.lr * (step + 1) / warmup
        before = self.steps_before_decay(steps)
        done = min(1, max(0, step + 1 - before) / max(1, steps - before))
        left = (1 + math.cos(math.pi * done)) / 2 if self.decay == "cosine" else 1 - done
        return self.lr * (self.final_lr + (1 - self.final_lr) * left)

    def build(
        self, model: nn.Module, dtype: torch.dtype = torch.float32, replicas: Any = None
    ) -> torch.optim.AdamW:
        """For a transformer, or a module with one as `model`. Only Muon uses the rest."""
        groups = [{"params": named, "role": role} for role, named in by_role(model).items()]
        optimizer = (
            Muon(groups, divisions(model), dtype, replicas)
            if self.name == "muon"
            else torch.optim.AdamW(groups, fused=True)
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
            group["by_head"] = self.by_head
            group["weight_decay"] = 0.0 if group["role"] == "vector" else self.weight_decay


def by_role(model: nn.Module) -> dict[str, list[tuple[str, Tensor]]]:
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    tables |= {m.head_weight for m in model.modules() if isinstance(m, Network)}
    roles: dict[str, list[tuple[str, Tensor]]] = {"matrix": [], "table": [], "vector": []}
    for name, p in model.named_parameters():
        role = "vector" if p.dim() < 2 else "table" if p in tables else "matrix"
        roles[role].append((name.removeprefix("model."), p))
    return roles


def unsaid_divisions(model: Network) -> list[str]:
    """A warning for each design that has matrices without `by_head` or `undivided`."""
    unsaid = {p for _, p in by_role(model)["matrix"]} - divisions(model).keys()
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for layer, block in zip(model.layers, model.blocks, strict=True):
        designs = [(layer.attention, block.attention)]
        designs += [(layer.routing.router, block.router)] if layer.routing else []
        for design, module in designs:
            for name in (name for name, p in module.named_parameters() if p in unsaid):
                names[design][name.removesuffix(".weight")] = None
    return [
        f"{design} does not say which heads are in {', '.join(matrices)}. Muon takes such a matrix "
        "as one, but the built-in designs' head by head, so a comparison would be unfair. Wrap "
        "each in `zoo.by_head(layer, width)`, or in `zoo.undivided(layer)` if it has no heads."
        for design, matrices in names.items()
    ]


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
