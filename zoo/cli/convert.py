"""zoo convert: after its two names, it takes the same recipes and flags as zoo fit."""

from zoo.cli.tables import say, show
from zoo.errors import ZooError
from zoo.training.keys import require_known_flags

_USAGE = """usage: zoo convert SOURCE OUT --config DESIGN --data.path TEXT [options]

Give a trained model another attention design, and report its loss and cache before and after.

  SOURCE                   a checkpoint, a folder or a hub name
  OUT                      a new or empty folder
  --config, --model.*      the new design, as in zoo fit
  --data.*                 the text to fit and to score on, as in zoo fit
  --convert.tokens N       how much text the new layers are fitted on; 0 keeps their start
  --convert.keep_layers N  this many layers keep their attention, chosen by measuring each
  --convert.step_tokens N  the tokens in each step of the fit
  --convert.rate RATE      its peak rate, as a share of the weights' size
  --convert.together SHARE of its steps that fit all new layers at once, to the logits
  --trainer.accelerator    cpu or cuda (default: a GPU if there is one)
  --plugin FILE            a Python file of variants and routers
  --print_config           show every setting, and stop"""


def main(command: str, args: list[str]) -> None:
    if {"-h", "--help"} & {*args}:
        print(_USAGE)
        raise SystemExit(0)
    if len(args) < 2 or any(word.startswith("-") for word in args[:2]):
        raise ZooError("zoo convert takes SOURCE and OUT first. See `zoo convert --help`.")
    require_known_flags(args)
    from zoo.training.convert import convert_with  # no error above need wait for PyTorch
    from zoo.training.settings import recipe_parser

    source, out, *rest = args
    before, after, tokens, harm = convert_with(source, out, *recipe_parser(command).split(rest))
    if harm:
        show([">layer", ">KL when replaced alone"], ((n, f"{kl:.4f}") for n, kl in harm.items()))
        print()
    say(f"before: {before.label}", f"after:  {after.label}", "")
    rows = (
        (
            name,
            f"{each.loss:.4f}",
            "no working cache" if each.cache_bytes is None else f"{each.cache_bytes:,.0f}",
            f"{each.attended_share:.0%}",
        )
        for name, each in {"before": before, "after": after}.items()
    )
    show(["", ">loss", ">cache bytes/token", ">attends"], rows)
    say("", f"The loss changed by {after.loss - before.loss:+.4f} on {tokens:,} held-out tokens.")
    print(f"Saved {out}")
