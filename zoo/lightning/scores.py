"""The losses that the module logs. They are not submodules, so no precision casts them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.model.metrics import TokenLoss
from zoo.storage.records import POSITION_RANGES


class TrainingLoss:
    """The mean since the last logged point, equal on all ranks. No step waits for the device."""

    def __init__(self, device: torch.device, nats: float = 0, tokens: float = 0) -> None:
        self.totals = torch.tensor([nats, tokens], dtype=torch.float64, device=device)
        self._of_step = torch.zeros_like(self.totals)
        self._first_bad_step = torch.zeros((), dtype=torch.long, device=device)

    def add(self, losses: Tensor, targets: Tensor) -> None:
        self._of_step += torch.stack([losses.sum(dtype=torch.float64), (targets >= 0).sum()])

    def end_step(self, step: int, ranks: int) -> Tensor:
        if ranks > 1:
            torch.distributed.all_reduce(self._of_step)
        self.totals += self._of_step
        self._of_step.zero_()
        mean = self.totals[0] / self.totals[1]
        self.note_unless_finite(self.totals[0], step)
        return mean

    def note_unless_finite(self, value: Tensor, step: int) -> None:
        first = self._first_bad_step
        self._first_bad_step = first.where(value.isfinite() | (first > 0), step)

    def require_finite(self) -> None:
        """Called before anything is logged or saved, so that neither holds a broken step."""
        if step := int(self._first_bad_step):
            raise ZooError(
                f"The loss or the gradient was not finite at step {step}, so the run has stopped. "
                "Any checkpoint is from before that step. Try a lower optimizer.lr."
            )


class HeldOutScores:
    """One validation or test: each set's metrics, and those of all the sets together."""

    def __init__(self, prefix: str, sets: Sequence[str], metric: Callable[[], TokenLoss]) -> None:
        self.prefix, self.overall = prefix, metric()
        self.by_set = [(name, metric()) for name in sets if len(sets) > 1]

    def add(
        self, set_index: int, batch: Mapping[str, Tensor], losses: Tensor, guesses: Tensor | None
    ) -> None:
        own = [self.by_set[set_index][1]] if self.by_set else []
        for metric in (self.overall, *own):
            metric.update(losses, batch["targets"], batch["target_bytes"], guesses)

    def compute(self) -> tuple[dict[str, float], dict[str, float], list[float]]:
        """The scalars, the loss in each range of positions, and the loss at each position."""
        overall = self.overall.compute()
        groups = {self.prefix: overall} | {
            f"{self.prefix}/{n}": m.compute() for n, m in self.by_set
        }
        scalars = {
            f"{group}/{key}": value.item()
            for group, scores in groups.items()
            for key, value in scores.items()
            if not key.endswith("_by_position")
        }
        nats, tokens = (
            overall[f"{key}_by_position"].reshape(-1).cpu() for key in ("nats", "tokens")
        )
        digits = len(str(len(nats) - 1))
        ranges = {
            f"{self.prefix}_by_position/{span[0]:0{digits}}-{span[-1]:0{digits}}": (
                nats[span].sum() / n
            ).item()
            for span in torch.arange(len(nats)).tensor_split(POSITION_RANGES)
            if (n := tokens[span].sum())
        }
        return scalars, ranges, (nats / tokens).tolist()
