"""The checks of `zoo check`, for a plugin's own tests.

@pytest.mark.parametrize("check", zoo.testing.CHECKS)
def test_conforms(check):
    zoo.testing.require(check, "my_attention")
"""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from zoo.errors import ZooError, brief, suggest
from zoo.model import Architecture
from zoo.model.initialisation import seeded
from zoo.testing.checks import CHECKS, Declined, Failed

__all__ = ["CHECKS", "Result", "require", "run", "small"]

SIZE = {"d_model": 64, "n_layers": 2, "n_heads": 8, "head_dim": 16, "ffn_dim": 32, "vocab_size": 64}


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["passed", "failed", "declined"]
    detail: str


def small(attention: str, **settings: Any) -> Architecture:
    """The model that is checked. `settings` are those of a recipe's `model` section."""
    return Architecture.from_dict(SIZE | settings | {"attention": attention}).resolved()


def run(check: str, architecture: Architecture) -> Result:
    if check not in CHECKS:
        raise ZooError(f"There is no check '{check}'. {suggest(check, CHECKS)}")
    try:
        with seeded(0, check), torch.enable_grad():
            return Result(check, "passed", CHECKS[check](architecture))
    except Declined as reason:
        return Result(check, "declined", str(reason))
    except Failed as reason:
        return Result(check, "failed", str(reason))
    except Exception as error:
        return Result(check, "failed", _one_line(error))


def require(check: str, attention: str, **settings: Any) -> None:
    """Raise AssertionError if the variant fails the check. Declining an optional ability passes."""
    result = run(check, small(attention, **settings))
    if result.status == "failed":
        raise AssertionError(f"{attention} fails '{check}': {result.detail}")


def _one_line(error: Exception) -> str:
    """The error, and the last line outside the zoo and PyTorch that led to it."""
    ours = Path(__file__).parents[1], Path(torch.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not any(map(Path(f.filename).is_relative_to, ours))]
    place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{brief(error)}{place}"
