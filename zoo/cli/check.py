"""zoo check."""

from zoo import testing
from zoo.cli.parser import Parser
from zoo.errors import ZooError
from zoo.model.cost import measure
from zoo.training.recipes import parse_value

_LENGTH = 2048


def main(command: str, args: list[str]) -> None:
    parser = Parser(
        "zoo check", description="Check a variant on a small model with random weights."
    )
    parser.add_argument("name", help="any registered variant")
    parser.add_argument(
        "--model.attention_args", metavar="YAML", default="{}", help="such as '{kv_rank: 32}'"
    )
    for key in ("d_model", "n_layers", "n_heads", "head_dim"):
        parser.add_argument(
            f"--model.{key}",
            type=int,
            default=testing.SIZE[key],
            metavar="N",
            help="default: %(default)s",
        )
    given, rest = parser.parse_known_args(args)
    settings = {key.removeprefix("model."): value for key, value in vars(given).items()}
    settings["attention_args"] = _options(settings["attention_args"], rest)
    shape = testing.small(settings.pop("name"), **settings)
    shape.build_attention(0)  # a wrong option is the user's mistake, and not eleven failures

    failed = False
    for check in testing.CHECKS:
        result = testing.run(check, shape)
        failed |= result.status == "failed"
        status = "FAILED" if result.status == "failed" else result.status
        print(f"{status:<9} {check:<12} {result.detail}", flush=True)
    if failed:
        raise SystemExit(1)
    cost = measure(shape, _LENGTH)
    print(
        f"\nWith {shape.n_layers} layers of {shape.n_heads} heads of {shape.head_dim}, "
        f"d_model {shape.d_model} and {_LENGTH:,} tokens:\n"
        f"  {cost.attention_parameters:,} attention parameters, "
        f"and {cost.table_parameters:,} in tables\n"
        f"  {cost.flops_per_token:,.0f} training FLOPs per token\n"
        f"  {cost.cache_per_token:,} cached numbers per token"
    )


def _options(whole: str, flags: list[str]) -> dict[str, object]:
    """`--model.attention_args`, with any `--model.attention_args.KEY VALUE` over it."""
    options, prefix = parse_value(whole, "--model.attention_args"), "--model.attention_args."
    words = [
        word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--") else [flag])
    ]
    keys, values = words[::2], words[1::2]
    if (
        not isinstance(options, dict)
        or len(keys) > len(values)
        or not all(k.startswith(prefix) for k in keys)
    ):
        raise ZooError(f"Give options as {prefix}KEY VALUE, not as: {' '.join(flags) or whole}")
    return options | {
        k.removeprefix(prefix): parse_value(v, k) for k, v in zip(keys, values, strict=True)
    }
