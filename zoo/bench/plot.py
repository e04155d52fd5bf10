"""Speed and memory against length, with a row of panels for each kind of work."""

from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from zoo.bench.cases import Row
from zoo.studies.reporting.style import RC, log_ticks, look

_PANELS = {"tokens_per_s": ("Tokens per second", 1), "peak_bytes": ("Peak memory (MiB)", 2**20)}
_DASHES = "-", "--", ":", "-."


def plot(rows: list[Row], title: str, path: Path) -> None:
    rows = [row for row in rows if "skipped" not in row]
    works = list(dict.fromkeys(row["work"] for row in rows))
    lengths = sorted({row["length"] for row in rows})
    varied = [key for key in ("kernel", "batch", "shards") if len({row[key] for row in rows}) > 1]
    lines: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["length"]):
        lines[row["variant"], "".join(f", {key} {row[key]}" for key in varied)].append(row)
    variants = list(dict.fromkeys(variant for variant, _ in lines))
    settings = list(dict.fromkeys(setting for _, setting in lines))

    with matplotlib.rc_context(RC):
        figure = Figure(figsize=(10, 0.4 + 3.4 * max(1, len(works))), layout="constrained")
        figure.suptitle(title)
        grid = figure.subplots(max(1, len(works)), len(_PANELS), squeeze=False)
        for work, panels in zip(works, grid, strict=False):
            for axes, (key, (label, unit)) in zip(panels, _PANELS.items(), strict=True):
                for (variant, setting), points in lines.items():
                    x, y = ([p[k] for p in points if p["work"] == work] for k in ("length", key))
                    style = look(variants.index(variant))
                    style["linestyle"] = _DASHES[settings.index(setting) % len(_DASHES)]
                    axes.loglog(x, [value / unit for value in y], label=variant + setting, **style)
                axes.set(title=work, xlabel="Length (tokens)", ylabel=label)
                axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
                axes.set_xticks([], minor=True)
                log_ticks(axes.yaxis, *axes.get_ylim())
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(path, dpi=130)
