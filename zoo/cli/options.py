"""Flags that several commands share."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

import torch

from zoo import interop
from zoo.errors import ZooError
from zoo.model import RoutingPolicy, Transformer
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
    parser.add_argument(
        "--model.routing", metavar="YAML", help="null turns the model's routing off"
    )
    for field in fields(RoutingPolicy):
        parser.add_argument(f"--model.routing.{field.name}", metavar="VALUE", help="as in zoo fit")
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
    return device, DTYPES[
        args.dtype or ("bf16" if torch.cuda.is_bf16_supported(False) else "float16")
    ]


def load_model(args: Namespace, move: bool = True) -> Transformer:
    """The model that `add_model_options` describes, on its device unless `move` is off."""
    device, dtype = ready_device(args)
    given = {
        key.removeprefix("model."): parse_value(text, f"--{key}")
        for key, text in vars(args).items()
        if key.startswith("model.") and text is not None
    }
    routing = {k.partition(".")[2]: given.pop(k) for k in list(given) if k.startswith("routing.")}
    if routing and given.get("routing", {}) is None:
        raise ZooError(f"--model.routing null turns off what --model.routing.{min(routing)} sets.")
    if routing or given.get("routing") is not None:
        stored = interop.read(args.source).architecture.to_dict()["routing"]
        given["routing"] = _checked_routing(stored, given.get("routing") or {}, routing)
    return interop.load(args.source, dtype=dtype, device=device if move else "cpu", **given)


def _checked_routing(stored: dict[str, Any] | None, whole: Any, keys: dict[str, Any]) -> Any:
    from jsonargparse import ArgumentError
    from jsonargparse import ArgumentParser as TypedParser

    typed = TypedParser(exit_on_error=False)
    typed.add_class_arguments(RoutingPolicy, "model.routing")
    try:
        merged = {"model": {"routing": {**(stored or {}), **whole, **keys}}}
        return typed.parse_object(merged).as_dict()["model"]["routing"]
    except (ArgumentError, TypeError) as error:
        raise ZooError(f"--model.routing: {error}") from error
