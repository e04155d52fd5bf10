"""The checks of `zoo check`, for a plugin's own tests.

`checks.py` lists them. A test looks like this:

    @pytest.mark.parametrize("check", zoo.testing.CHECKS)
    def test_conforms(check):
        zoo.testing.require(check, "my_attention")
"""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from zoo.attention import registry
from zoo.errors import ZooError, brief, suggest
from zoo.model import Architecture
from zoo.model.checking.subject import Declined, Failed, Subject, widest
from zoo.testing.checks import CHECKS

__all__ = ["CHECKS", "Result", "require", "run", "small"]

SIZE = {
    "d_model": 64,
    "n_layers": 4,
    "n_heads": 8,
    "head_dim": 16,
    "ffn_dim": 32,
    "vocab_size": 256,
}
LENGTH, _LONGEST = 2048, 8192


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["passed", "failed", "declined"]
    detail: str


def small(attention: str, **settings: Any) -> Architecture:
    """The model that is checked. `settings` are those of a recipe's `model` section."""
    size = SIZE | {"n_layers": max(SIZE["n_layers"], len(settings.get("layers") or []))}
    return Architecture.from_dict(size | settings | {"attention": attention}).resolved(seq_len=128)


def beyond_its_sizes(architecture: Architecture) -> int:
    """A length past any number among the design's settings, which may be a count of tokens."""
    sizes: list[object] = []
    for layer in architecture.all_layers():
        given = [layer.attention_args, layer.routing.router_args if layer.routing else {}]
        for cls, args in zip(layer.plugins, given, strict=False):
            options = {name: each.default for name, each in registry.options(cls).items()}
            sizes += (options | args).values()
    counts = (n + n // 4 for n in sizes if type(n) is int and n <= _LONGEST)
    return max(LENGTH, 2 * min(widest(architecture), _LONGEST), *counts)


def run(
    check: str,
    architecture: Architecture,
    device: torch.device | None = None,
    length: int | None = None,
) -> Result:
    """Run one check. By default it uses a GPU if there is one, at `beyond_its_sizes` tokens."""
    if check not in CHECKS:
        raise ZooError(f"There is no check '{check}'. {suggest(check, CHECKS)}")
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    subject = Subject(architecture, device, length or beyond_its_sizes(architecture))
    try:
        with subject.conditions(check):
            return Result(check, "passed", CHECKS[check](subject))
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
