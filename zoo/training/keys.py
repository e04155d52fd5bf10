"""Refuse unknown settings. It imports no PyTorch, so a mistyped flag is reported at once."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path

from zoo.errors import ZooError
from zoo.training.recipes import MERGED_BY_KEY

LISTED = Path(__file__).with_name("keys.txt")  # `python -m zoo.training.code` writes it
NOT_OFFERED = {
    *("barebones", "enable_autolog_hparams", "limit_predict_batches", "model_registry"),
    *("reload_dataloaders_every_n_epochs", "sync_batchnorm", "use_distributed_sampler"),
}
_INSTEAD = {f"trainer.{key}": "It would have no effect here." for key in NOT_OFFERED} | {
    "data.seed": "Set seed_everything, which seeds the weights and the order of the data."
}
_FREE = "model.attention_args.", "model.routing.router_args.", "data.val.", "data.test."
# The trainer's settings depend on Lightning's release, and the others are the parser's own syntax.
_LEFT_TO_THE_PARSER = re.compile(r"trainer\..*|config|help|print_config|.*(\.help|\+)")


def require_setting(key: str, known: Collection[str], place: str = "") -> None:
    if key not in known and not key.startswith(_FREE):
        advice = _INSTEAD.get(key) or _nearest(key, known)
        raise ZooError(f"{place}{key} is not a setting. {advice}")


def require_known_flags(args: Iterable[str]) -> None:
    """A first look at a command line, by the list of settings that ships with the zoo."""
    known = LISTED.read_text().split()
    for word in args:
        key = word.partition("=")[0].removeprefix("--")
        if word[:2] == "--" and key not in MERGED_BY_KEY and not _LEFT_TO_THE_PARSER.fullmatch(key):
            require_setting(key, known)


def _nearest(key: str, known: Collection[str]) -> str:
    """Prefer a setting of the same last word: it is usually in the wrong section."""
    names = sorted({*known, "model.attention_args", "config", "print_config", "plugin"})
    word = key.rpartition(".")[2]
    same = [name for name in names if name.rpartition(".")[2] == word]
    near = same or get_close_matches(key.lower(), names, n=1, cutoff=0.75)
    if key.startswith("model.routing.") and not (near and "routing." in near[0]):
        return "A router's own options go under model.routing.router_args."
    if near:
        return f"Did you mean '{near[0]}'?"
    if key.startswith("model."):
        return "A variant's own options go under model.attention_args."
    return "`zoo fit --help` lists them."
