"""The `zoo` command. Each subcommand is a module with a `main(command, args)`, imported on use."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from zoo.errors import ZooError, suggest

COMMANDS = {
    "fit": ("train", "Train a model from a recipe, or resume one"),
    "validate": ("train", "Score a checkpoint on the validation text"),
    "test": ("train", "Score a checkpoint on the test text"),
    "prepare": ("prepare", "Tokenise a corpus ahead of time"),
    "generate": ("generate", "Continue a prompt"),
    "eval": ("evaluate", "Score a model on any text, or on lm-evaluation-harness tasks"),
    "convert": ("convert", "Give a trained model another attention design"),
    "export": ("export", "Write a model as safetensors, with its config and tokenizer"),
    "bench": ("bench", "Time variants and kernels on this machine"),
    "check": ("check", "Check that a variant is causal, and keeps the rest of the contract"),
    "new": ("new", "Write a plugin package to start from"),
    "list": ("listing", "Describe the variants, routers, kernels and recipes"),
    "sweep": ("sweep", "Run a study: arms, seeds and a report"),
    "compare": ("compare", "Report on runs"),
}


def main(args: Sequence[str] | None = None) -> None:
    os.environ.pop("MPLBACKEND", None)  # a notebook's, which matplotlib may be unable to import
    try:
        plugins, words = _split_off_plugins(sys.argv[1:] if args is None else args)
        command, *rest = words or ["--help"]
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(import_module("importlib.metadata").version("attention-zoo"))
        elif command in COMMANDS:
            _show_notes()
            for file in () if {"-h", "--help"} & {*rest} else plugins:
                import_module("zoo.attention.plugin_files").load(file)
            import_module(f"zoo.cli.{COMMANDS[command][0]}").main(command, rest)
        else:
            raise ZooError(f"'{command}' is not a command. {suggest(command, COMMANDS)}")
        sys.stdout.flush()
    except ZooError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # as under `| head`. Python would flush once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _split_off_plugins(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """`--plugin` may stand anywhere, and its files must be loaded before any name is looked up."""
    plugins, others, words = [], [], iter(args)
    for word in words:
        flag, equals, file = word.partition("=")
        if flag != "--plugin":
            others.append(word)
            continue
        file = file if equals else next(words, "")
        if not file or file.startswith("-"):
            raise ZooError("--plugin needs a Python file.")
        plugins.append(file)
    return plugins, others


def _show_notes() -> None:
    notes = logging.getLogger("zoo")
    notes.setLevel(logging.INFO)
    notes.handlers = [logging.StreamHandler()]


def _usage() -> str:
    commands = "\n".join(f"  {name:<9} {job}" for name, (_, job) in COMMANDS.items())
    return (
        "usage: zoo COMMAND [options]\n\n"
        "Find out whether an attention design is better, and at what cost.\n\n"
        f"{commands}\n\n"
        "Start with `zoo fit --config quickstart`. Every command takes --help and --plugin FILE."
    )
