"""zoo check: test a design against the contract, and give its costs."""

from typing import Any

from zoo import testing
from zoo.attention import registry
from zoo.cli.options import ready_device
from zoo.cli.parser import Parser
from zoo.errors import ZooError, require_known, require_positive
from zoo.model import Architecture, Transformer
from zoo.model.checking import soundness
from zoo.model.measuring.cost import measure
from zoo.model.optimizers import unsaid_divisions
from zoo.training import recipes

_TRIED_ANYWAY = "kernel", "compile", "recompute"


def main(command: str, args: list[str]) -> None:
    size = ", ".join(f"{key} {value}" for key, value in testing.SIZE.items())
    parser = Parser(
        "zoo check",
        description="Check a design on a small model with random weights. It takes any "
        f"--model.KEY VALUE of zoo fit. The sizes start as {size}.",
    )
    parser.add_argument("name", nargs="?", help="a variant, or a router, which is put on gqa")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--length",
        type=int,
        metavar="N",
        help="the most tokens to try (default: 2,048, or past the design's own sizes)",
    )
    parser.set_defaults(dtype=None)
    settings, rest = _model_flags(args)
    given = parser.parse(rest)
    require_positive(**{"--length": given.length})
    architecture, (device, _) = _architecture(given.name, settings), ready_device(given)
    length = given.length or testing.beyond_its_sizes(architecture)
    try:
        Transformer(architecture)
    except ZooError:  # a wrong option is the user's mistake, and not a dozen failures
        raise
    except Exception:  # which each check reports, with its line
        pass

    failed = False
    for check in testing.CHECKS:
        result = testing.run(check, architecture, device, length)
        failed |= result.status == "failed"
        status = "FAILED" if result.status == "failed" else result.status
        print(f"{status:<9} {check:<12} {result.detail}", flush=True)
    if failed:
        raise SystemExit(1)
    for note in soundness.slow_paths(architecture, device):
        print(f"{'slow':<9} {note}")
    for note in unsaid_divisions(Transformer(architecture)):
        print(f"{'unfair':<9} {note}")
    cost = measure(architecture, length)
    print(
        f"\nWith {architecture.n_layers} layers of {architecture.n_heads} heads of "
        f"{architecture.head_dim}, d_model {architecture.d_model} and {length:,} tokens:\n"
        f"  {cost.attention_parameters:,} attention parameters, "
        f"and {cost.table_parameters:,} in tables\n"
        f"  {cost.flops_per_token:,.0f} training FLOPs per token\n"
        f"  {cost.sequence_cache_bytes / length:,.0f} bytes of cache per token, and "
        f"{cost.sequence_cache_bytes:,} in all, in bf16"
    )


def _model_flags(args: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The `model` section that the flags give, and the other words."""
    flags, rest, words = {}, [], iter(args)
    for word in words:
        flag, equals, text = word.partition("=")
        if flag != "--model" and not flag.startswith("--model."):
            rest.append(word)
        elif not equals and (text := next(words, "--")).startswith("--"):
            raise ZooError(f"{flag} needs a value.")
        else:
            flags[flag.removeprefix("--")] = recipes.parse_value(text, flag)
    model = recipes.merge([flags]).get("model")
    if not isinstance(model, dict):
        raise ZooError(f"--model takes settings as `key: value`, not {model!r}.")
    return {key: value for key, value in model.items() if key not in _TRIED_ANYWAY}, rest


def _architecture(name: str | None, settings: dict[str, Any]) -> Architecture:
    require_known("model", Architecture, settings)
    if name is not None and name not in registry.names() and name in registry.router_names():
        routing = settings.get("routing")
        settings["routing"] = (routing if isinstance(routing, dict) else {}) | {"router": name}
    elif name is not None and settings.setdefault("attention", name) != name:
        raise ZooError(f"Name one variant, not both {name} and {settings['attention']}.")
    elif not settings.keys() & {"attention", "layers", "routing"}:
        raise ZooError("Name a variant or a router, or give --model.layers. `zoo list` has them.")
    try:
        architecture = testing.small(settings.pop("attention", "gqa"), **settings)
    except TypeError as error:
        raise ZooError(f"model: a value in {settings} has the wrong type: {error}.") from error
    routers = (layer.routing.router for layer in architecture.all_layers() if layer.routing)
    if name is not None and name not in (*architecture.variants, *routers):
        raise ZooError(
            f"No layer would be {name}. Put it in --model.layers, or leave its name out."
        )
    return architecture
