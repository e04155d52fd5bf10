"""zoo eval: score a stored model on text or on harness tasks."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from zoo import interop
from zoo.cli.options import add_model_options, load_model
from zoo.cli.parser import Parser
from zoo.cli.tables import show
from zoo.errors import ZooError
from zoo.interop.scoring import Scores, score

_LONGEST_DEFAULT = 8192  # published models state lengths that few devices can hold in a batch
_DATA_FLAGS: dict[str, dict[str, Any]] = {
    "path": {"nargs": "+", "help": "the text to score, in any form that zoo fit reads"},
    "seq_len": {"type": int, "help": f"default: the model's own, at most {_LONGEST_DEFAULT}"},
    "batch_size": {"type": int, "default": 8, "help": "sequences at once (default: 8)"},
    "eval_tokens": {"type": int, "help": "score only this many, evenly spaced (default: all)"},
    "mask_documents": {
        "type": str.lower,
        "choices": ["true", "false"],
        "help": "default: as trained",
    },
    "text_field": {"default": "text", "help": "the field that holds the text in JSON or Parquet"},
    "cache_dir": {"help": "where prepared data is kept"},
}


def main(command: str, args: list[str]) -> None:
    given = _parser().parse(args)
    if not (given.path or given.tasks):
        raise ZooError("There is nothing to score. Give --data.path, --tasks or both.")
    if not given.tasks and (given.limit, given.num_fewshot) != (None, None):
        raise ZooError("--limit and --num_fewshot apply to --tasks. See --data.eval_tokens.")
    if not given.path and (
        given.eval_tokens or given.mask_documents or given.cache_dir or given.text_field != "text"
    ):
        raise ZooError("With --tasks alone, only --data.seq_len and --data.batch_size apply.")
    if given.tasks:  # so that a missing extra is reported before any work
        from zoo.interop.harness import run_tasks
    data = {key: getattr(given, key) for key in _DATA_FLAGS}
    saved, model = interop.read(given.source), load_model(given)
    if given.seq_len is None:
        data["seq_len"] = min(saved.seq_len, _LONGEST_DEFAULT)
    masked = given.mask_documents
    data["mask_documents"] = saved.mask_documents if masked is None else masked == "true"
    architecture = model.design.warmed_up()
    report = {"source": given.source, "model": architecture.label, "seq_len": data["seq_len"]}
    report |= {key: architecture.to_dict()[key] for key in ("rope_base", "rope_scaling")}
    if not given.json:
        print(f"{architecture.label}; sequences of {data['seq_len']:,} tokens")
    if given.path:
        scores = score(model, **data)
        report |= {"mask_documents": data["mask_documents"], **asdict(scores)}
        if not given.json:
            _show_scores(scores)
    if given.tasks:
        names = [name for word in given.tasks for name in word.split(",")]
        options = {key: getattr(given, key) for key in ("batch_size", "num_fewshot", "limit")}
        with redirect_stdout(sys.stderr):  # the harness prints as it goes
            report["tasks"] = run_tasks(model, names, data["seq_len"], **options)
        if not given.json:
            _show_tasks(report["tasks"])
    if given.json:
        print(json.dumps(report, default=float))


def _parser() -> Parser:
    parser = Parser(
        "zoo eval", description="Score a model on any text, or on lm-evaluation-harness tasks."
    )
    add_model_options(parser)
    for key, options in _DATA_FLAGS.items():
        parser.add_argument(f"--data.{key}", dest=key, **options)
    parser.add_argument("--tasks", nargs="+", metavar="TASK", help="names, or YAML files")
    parser.add_argument("--num_fewshot", type=int, metavar="N", help="default: each task's own")
    parser.add_argument("--limit", type=int, metavar="N", help="the first N examples of each task")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    return parser


def _show_scores(scores: Scores) -> None:
    print(
        f"\nloss {scores.loss:.4f}, perplexity {scores.perplexity:.3f}, "
        f"{scores.bits_per_byte:.4f} bits per byte, over {scores.tokens:,} tokens\n"
    )
    length = len(scores.loss_by_position)
    edges = [0, *(2**power for power in range(4, (length - 1).bit_length())), length]
    rows = ((f"{a}-{b - 1}", f"{scores.loss_between(a, b):.4f}") for a, b in pairwise(edges))
    show([">positions", ">loss"], rows)


def _show_tasks(results: dict[str, dict[str, Any]]) -> None:
    rows = []
    for task, metrics in results.items():
        for key, value in metrics.items():
            metric, comma, answer_filter = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                error = metrics.get(f"{metric}_stderr,{answer_filter}", "N/A")
                rows.append([task, key.removesuffix(",none"), _number(value), _number(error)])
    print()
    show(["task", "metric", ">value", ">standard error"], rows)


def _number(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else str(value)
