"""zoo bench: time variants and kernels on this machine."""

import json
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

from zoo import attention
from zoo.bench.cases import WORKS, Case, Row
from zoo.cli.options import DTYPES, add_device_options, ready_device
from zoo.cli.parser import Parser
from zoo.cli.tables import show
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError, require_positive
from zoo.kernels.selection import candidates
from zoo.lightning.settings import ModelSettings
from zoo.model import Architecture
from zoo.model.measuring import timing
from zoo.progress import tracked
from zoo.studies.sweeping.planning import known_vocabulary
from zoo.training import machine, recipes, resolving
from zoo.training.settings import recipe_parser

# The flag that says the same as a recipe's setting, or says it in its place.
_OWN_FLAG = {"model.attention": "variants", "model.kernel": "kernels", "data.seq_len": "lengths"}
_INSTEAD = {
    "data.batch_size": "--batches",
    "data.micro_batch_size": "--batches",
    "trainer.precision": "--dtype",
    "trainer.accelerator": "--device",
}
_ONLY_TRAIN = "model.compile", "model.recompute", "data.mask_documents"


def main(command: str, args: list[str]) -> None:
    given, recipe_flags = _parser().parse_known_args(args)
    device, dtype = ready_device(given)
    if given.dtype is None and machine.default_precision(device.type) == "bf16-mixed":
        dtype = DTYPES["bf16"]
    if given.output:
        _make_folder(given.output)
    cases = list(_cases(given, recipe_flags, device, dtype))
    rows = [case.measure(given.seconds) for case in tracked(cases, "Timing")]
    flops, bandwidth = timing.peak_flops(device, dtype), timing.peak_bandwidth(device)
    title = f"{machine.device_name(device)}, {str(dtype).removeprefix('torch.')}"
    print(f"{title}. Measured peaks: {flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s.")
    for work in dict.fromkeys(given.work):
        _table(work, [row for row in rows if row["work"] == work])
    if given.output:
        from zoo.bench.plot import plot

        results = {
            "machine": title,
            "peak_flops": flops,
            "peak_bytes_per_s": bandwidth,
            "versions": machine.versions(),
            "arguments": args,
            "rows": rows,
        }
        (given.output / "bench.json").write_text(json.dumps(results, indent=2))
        plot(rows, title, given.output / "bench.png")
        print(f"\nWrote bench.json and bench.png in {given.output}")
    if all("skipped" in row for row in rows):
        raise ZooError("Nothing could be timed.")


def _parser() -> Parser:
    parser = Parser(
        "zoo bench",
        description="Time models on random data. --config and --model.* set their size.",
        allow_abbrev=False,
    )
    parser.add_argument("--work", nargs="+", choices=WORKS, default=["train"])
    parser.add_argument(
        "--variants", nargs="+", metavar="NAME", help="default: the recipe's, or all"
    )
    parser.add_argument("--kernels", nargs="+", metavar="NAME", help="default: model.kernel")
    parser.add_argument("--lengths", nargs="+", type=int, metavar="N", help="default: data.seq_len")
    parser.add_argument("--batches", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument(
        "--shards", nargs="+", type=int, default=[1], metavar="N", help="time one rank of N"
    )
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="about how long to repeat each case"
    )
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="write bench.json and bench.png here"
    )
    add_device_options(parser, dtype="what training would use here")
    return parser


def _cases(
    given: Namespace, flags: list[str], device: torch.device, dtype: torch.dtype
) -> Iterator[Case]:
    parser = recipe_parser()
    overlays, _ = parser.split(flags)
    _require_in_effect(
        given, [word[2:].partition("=")[0] for word in flags if word.startswith("--")]
    )
    for kernel in given.kernels or ():
        candidates(kernel)
    asked = resolving.resolve("bench", overlays).recipe["model"]
    named = (
        asked["init_from"] or asked["layers"] or recipes.merge(overlays)["model"].get("attention")
    )
    names = given.variants or ([] if named else filter(_usable, attention.names()))
    for variant in [{"model.attention": name} for name in names] or [{}]:
        recipe = resolving.resolve("bench", [*overlays, variant]).recipe
        settings, data = ModelSettings(**recipe["model"]), recipe["data"]
        vocabulary = known_vocabulary(recipe) or load_tokenizer(data["tokenizer"]).vocab_size
        sizes = given.lengths or [data["seq_len"]], given.batches, given.shards
        kernels = given.kernels or [settings.kernel]
        for work, kernel, length, batch, shards in product(given.work, kernels, *sizes):
            require_positive(**{"--lengths": length, "--batches": batch, "--shards": shards})
            if work != "train" or shards == given.shards[0]:  # training is not split this way
                yield Case(
                    work,
                    settings.architecture().resolved(length, vocabulary),
                    kernel,
                    length,
                    batch,
                    device,
                    dtype,
                    shards=1 if work == "train" else shards,
                    documents=data["mask_documents"],
                    compiled=settings.compile is True,
                    recompute=settings.recompute,
                )


def _require_in_effect(given: Namespace, keys: list[str]) -> None:
    """Refuse a flag that would not change the timing. A recipe file may hold such settings."""
    timed = "config", "model", "data.tokenizer", *_OWN_FLAG, *_ONLY_TRAIN
    for key in keys:
        if key in _OWN_FLAG and getattr(given, _OWN_FLAG[key]):
            raise ZooError(f"Give --{key} or --{_OWN_FLAG[key]}, not both.")
        if key in _ONLY_TRAIN and "train" not in given.work:
            raise ZooError(f"--{key} applies only to --work train.")
        if key not in timed and not key.startswith("model."):
            instead = f" Use {_INSTEAD[key]}." if key in _INSTEAD else ""
            raise ZooError(f"--{key} has no effect on zoo bench.{instead}")
    if set(given.work) == {"train"} and given.shards != [1]:
        raise ZooError("--shards applies only to --work prefill and decode.")


def _usable(name: str) -> bool:
    """A plugin that is broken, or needs options, must not stop the others from being timed."""
    try:
        Architecture(name).resolved()
    except ZooError as reason:
        print(f"Skipped {name}: {reason}")
        return False
    return True


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"--output: cannot create {folder}: {error.strerror}.") from error


def _table(work: str, rows: list[Row]) -> None:
    columns = {
        ">ms": lambda row: f"{row['seconds'] * 1e3:,.2f}",
        ">tokens/s": lambda row: f"{row['tokens_per_s']:,.0f}",
        ">peak MiB": lambda row: f"{row['peak_bytes'] / 2**20:,.0f}",
    }
    if work == "decode":
        columns[">cache MiB"] = lambda row: f"{row['cache_bytes'] / 2**20:,.1f}"
        columns[">cache GB/s"] = lambda row: f"{row['cache_bytes_per_s'] / 1e9:,.1f}"
    columns[">of peak"] = lambda row: f"{row['share_of_peak']:.0%}" if row["share_of_peak"] else "-"
    sizes = ["length", "batch"]
    if any(row["shards"] > 1 for row in rows):
        sizes.append("shards")
    print()
    show(
        [work, "kernel", *(f">{size}" for size in sizes), *columns],
        (
            [
                row["label"],
                row["ran_on"],
                *(row[size] for size in sizes),
                *(cell(row) for cell in columns.values()),
            ]
            for row in rows
            if "skipped" not in row
        ),
    )
    for note in dict.fromkeys(
        f"{r['variant']} on {r['kernel']}: {r['skipped']}" for r in rows if "skipped" in r
    ):
        print(f"Skipped {note}")
