"""zoo list: describe the variants, routers, kernels and recipes."""

import inspect

import torch

from zoo.attention import registry
from zoo.attention.signatures import required
from zoo.cli.parser import Parser
from zoo.cli.tables import show
from zoo.errors import ZooError, first_line, suggest
from zoo.kernels import KERNELS, Call
from zoo.kernels.selection import obstacle
from zoo.model import Architecture
from zoo.model.measuring.cost import measure
from zoo.registered import Key, how_to_get
from zoo.training import recipes

_LENGTH = 2048
_SIZE = (
    "Sizes are of one layer at d_model 768, with 12 heads of 64. "
    f"The cache is in bf16, at {_LENGTH:,} tokens."
)


def main(command: str, args: list[str]) -> None:
    parser = Parser("zoo list", description="Describe the variants, routers, kernels and recipes.")
    parser.add_argument("name", nargs="?", help="a variant or router, to describe with its options")
    name = parser.parse(args).name
    if name is not None:
        _describe_all_called(name)
        return
    show(
        ["variant", "full name", "paper", ">parameters", ">cache B/tok", "options"],
        (_row(Key("attention", name)) for name in registry.names()),
    )
    print(f"{_SIZE}\n")
    show(
        ["router", "what it chooses", "paper", "options"],
        (_row(Key("router", name)) for name in registry.router_names()),
    )
    print()
    show(["kernel", "what it is", "here"], ((k, what, _status(k)) for k, what in KERNELS.items()))
    print()
    show(
        ["recipe", "what it is"],
        ((name, recipes.headline(path)) for name, path in recipes.bundled().items()),
    )


def _row(key: Key) -> list[str]:
    sized = key.kind == "attention"
    try:
        cls = registry.find(key)
        sizes = _sizes(key.name) if sized else ()
        options = ", ".join(map(_shown, registry.options(cls).values()))
        return [key.name, _title(cls).rstrip("."), cls.paper, *sizes, options]
    except Exception as error:  # one broken plugin must not hide the others
        return [key.name, f"unusable: {error}", "", *(("", "") if sized else ()), ""]


def _title(cls: type) -> str:
    """A parent's docstring would describe another design."""
    return first_line(cls.__doc__ or f"A subclass of {cls.__bases__[0].__name__}.")


def _shown(option: inspect.Parameter) -> str:
    return f"**{option.name}" if option.kind is option.VAR_KEYWORD else option.name


def _sizes(name: str) -> tuple[str, str]:
    if required(registry.options(registry.variant(name))):
        return "-", "-"
    cost = measure(Architecture(name, d_model=768, n_layers=1, n_heads=12, ffn_dim=8), _LENGTH)
    return f"{cost.attention_parameters:,}", f"{cost.sequence_cache_bytes / _LENGTH:,.0f}"


def _describe_all_called(name: str) -> None:
    variants, routers = registry.names(), registry.router_names()
    if name not in variants + routers:
        nearest, advice = suggest(name, {*variants, *routers}), how_to_get(Key("attention", name))
        raise ZooError(f"'{name}' is neither a variant nor a router. {nearest} {advice}")
    if name in variants:
        _describe(Key("attention", name), about_module=True)
        parameters, cache = _sizes(name)
        print(f"\n{parameters} parameters, {cache} bytes of cache per token.\n{_SIZE}")
    if name in routers:
        print("\nThe router " if name in variants else "The router ", end="")
        _describe(Key("router", name), about_module=name not in variants)


def _describe(key: Key, about_module: bool) -> None:
    cls = registry.find(key)
    print(f"{key.name}: {_title(cls)} {cls.paper}")
    print(f"{cls.__module__}.{cls.__qualname__}, from {registry.source(key)}\n")
    if about_module and (about := inspect.getdoc(inspect.getmodule(cls))):
        print(f"{about}\n")
    if options := registry.options(cls):
        help_of = registry.option_help(cls)
        defaults = {name: p.default for name, p in options.items() if p.default is not p.empty}
        defaults |= dict.fromkeys(required(options), "required")
        show(
            [registry.SETTINGS[key.kind], "type", "default", ""],
            (
                (
                    _shown(p),
                    "" if p.annotation is p.empty else inspect.formatannotation(p.annotation),
                    defaults.get(name, ""),
                    help_of.get(name, ""),
                )
                for name, p in options.items()
            ),
        )


def _status(kernel: str) -> str:
    gpu = torch.cuda.is_available()
    device, dtype = (
        (torch.device("cuda", 0), torch.float16) if gpu else (torch.device("cpu"), torch.float32)
    )
    reason = obstacle(kernel, Call(device, dtype, 2, 2, 64, 0, 64))
    return f"no: {reason}" if reason else "usable"
