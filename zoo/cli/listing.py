"""zoo list."""

import inspect

import torch

from zoo.attention import registry
from zoo.cli.parser import Parser
from zoo.cli.tables import show
from zoo.errors import first_line
from zoo.kernels import KERNELS, Call
from zoo.kernels.selection import obstacle
from zoo.model import Architecture
from zoo.model.cost import measure
from zoo.training import recipes

_SIZE = "Sizes are at d_model 768, with 12 heads of 64. Parameters and cache are per layer."


def main(command: str, args: list[str]) -> None:
    parser = Parser("zoo list", description="Describe the variants, kernels and recipes.")
    parser.add_argument("name", nargs="?", help="one variant, to describe with its options")
    name = parser.parse(args).name
    if name is not None:
        _describe(name)
        return
    show(
        ["variant", "full name", "paper", ">parameters", ">cache/token", "options"],
        map(_row, registry.names()),
    )
    print(f"{_SIZE}\n")
    show(["kernel", "what it is", "here"], ((k, what, _status(k)) for k, what in KERNELS.items()))
    print()
    show(
        ["recipe", "what it is"],
        ((name, recipes.headline(path)) for name, path in recipes.bundled().items()),
    )


def _row(name: str) -> list[str]:
    try:
        cls = registry.variant(name)
        title = first_line(inspect.getdoc(cls) or "").rstrip(".")
        return [name, title, cls.paper, *_sizes(name), ", ".join(registry.options(cls))]
    except Exception as error:  # one broken plugin must not hide the others
        return [name, f"unusable: {error}", "", "", "", ""]


def _sizes(name: str) -> tuple[str, str]:
    if any(
        p.default is p.empty and p.kind is not p.VAR_KEYWORD
        for p in registry.options(registry.variant(name)).values()
    ):
        return "-", "-"
    cost = measure(Architecture(name, d_model=768, n_layers=1, n_heads=12, ffn_dim=8))
    return f"{cost.attention_parameters:,}", f"{cost.cache_per_token:,}"


def _describe(name: str) -> None:
    cls = registry.variant(name)
    print(f"{name}: {first_line(inspect.getdoc(cls) or '')} {cls.paper}")
    print(f"{cls.__module__}.{cls.__qualname__}, from the package {registry.package(name)}\n")
    if about := inspect.getdoc(inspect.getmodule(cls)):
        print(f"{about}\n")
    if options := registry.options(cls):
        help_of = registry.option_help(cls)
        show(
            ["attention_args", "type", "default", ""],
            (
                (
                    key,
                    "" if p.annotation is p.empty else inspect.formatannotation(p.annotation),
                    "required" if p.default is p.empty else p.default,
                    help_of.get(key, ""),
                )
                for key, p in options.items()
            ),
        )
    parameters, cache = _sizes(name)
    print(f"\n{parameters} parameters, {cache} cached numbers per token. {_SIZE}")


def _status(kernel: str) -> str:
    gpu = torch.cuda.is_available()
    device, dtype = (
        (torch.device("cuda", 0), torch.float16) if gpu else (torch.device("cpu"), torch.float32)
    )
    reason = obstacle(kernel, Call(device, dtype, 2, 2, 64, 0, 64))
    return f"no: {reason}" if reason else "usable"
