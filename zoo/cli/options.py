"""Flags that several commands share."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

import torch

from zoo import interop
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.model.architecture import SUBSECTIONS
from zoo.model.memory import retain_freed_memory
from zoo.training.recipes import parse_value

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "float16": torch.float16}


def add_device_options(parser: ArgumentParser, dtype: str = "bf16 on a GPU, else float32") -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--dtype", choices=DTYPES, help=f"default: {dtype}")


def add_model_options(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint, or a folder or hub name that zoo.load reads")
    add_device_options(parser)
    parser.add_argument("--model.kernel", metavar="KERNEL", default="auto", help="as in zoo fit")
    parser.add_argument("--model.rope_base", metavar="VALUE", help="as in zoo fit")
    parser.add_argument("--model.window", metavar="VALUE", help="as in zoo fit")
    for name, section in SUBSECTIONS.items():
        parser.add_argument(f"--model.{name}", metavar="YAML", help="null turns it off")
        for field in fields(section):
            parser.add_argument(
                f"--model.{name}.{field.name}", metavar="VALUE", help="as in zoo fit"
            )
    parser.add_argument("--model.attention_args", metavar="YAML", help="options to override")


def ready_device(args: Namespace) -> tuple[torch.device, torch.dtype]:
    try:
        device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ZooError(f"--device must be cpu, cuda or cuda:N, not '{args.device}'.") from None
    if device.type == "cpu":
        retain_freed_memory()
        return device, DTYPES[args.dtype or "float32"]
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ZooError(f"--device {device} is not available here.")
    name = args.dtype or ("bf16" if torch.cuda.is_bf16_supported(False) else "float16")
    return device, DTYPES[name]


def load_model(args: Namespace, move: bool = True) -> Transformer:
    """The model that `add_model_options` describes, on its device unless `move` is off."""
    device, dtype = ready_device(args)
    given = {
        key.removeprefix("model."): parse_value(text, f"--{key}")
        for key, text in vars(args).items()
        if key.startswith("model.") and text is not None
    }
    for name in SUBSECTIONS:
        keys = {k.partition(".")[2]: given.pop(k) for k in list(given) if k.startswith(f"{name}.")}
        if keys and given.get(name, {}) is None:
            raise ZooError(f"--model.{name} null turns off what --model.{name}.{min(keys)} sets.")
        if keys or given.get(name) is not None:
            stored = interop.read(args.source).architecture.to_dict()[name]
            given[name] = _checked(name, stored, given.get(name) or {}, keys)
    if type(base := given.get("rope_base", 1)) not in (int, float):
        raise ZooError(f"--model.rope_base must be a number, not {base!r}.")
    model = interop.load(args.source, dtype=dtype, device=device if move else "cpu", **given)
    if not model.architecture.is_built_in:
        from zoo.training import code  # which imports Lightning, so other models start sooner

        code.note_if_edited(args.source)
    rotates = any(block.attention.site.rope for block in model.blocks)
    if not rotates and (unused := given.keys() & {"rope_base", "rope_scaling"}):
        raise ZooError(f"--model.{min(unused)} changes nothing: no layer of this model has RoPE.")
    return model


def _checked(name: str, stored: dict[str, Any] | None, whole: Any, keys: dict[str, Any]) -> Any:
    from jsonargparse import ArgumentError
    from jsonargparse import ArgumentParser as TypedParser

    typed = TypedParser(exit_on_error=False)
    typed.add_class_arguments(SUBSECTIONS[name], f"model.{name}")
    try:
        merged = {"model": {name: {**(stored or {}), **whole, **keys}}}
        parsed = typed.parse_object(merged).as_dict()["model"][name]
    except (ArgumentError, TypeError) as error:
        raise ZooError(f"--model.{name}: {error}") from error
    return {key: parsed[key] for key in (*whole, *keys)}  # entries of `layers` keep their others
