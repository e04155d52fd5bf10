import re
from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.studies.simulated import write_run, write_study
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.reporting import latex, style
from zoo.studies.reporting.layout import Panel
from zoo.studies.reporting.panels import Canvas

# Linear RGB as dichromats see it: Machado, Oliveira and Fernandes (2009), at full severity.
VISIONS = {
    "normal": np.eye(3),
    "protan": [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]],
    "deutan": [[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
    "tritan": [[1.2555, -0.0767, -0.1788], [-0.0784, 0.9308, 0.1476], [0.0047, 0.6914, 0.3039]],
}
# Ottosson's Oklab (2020), in which about 0.02 is just noticeable.
CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
LOCAL = {"local": {"model.routing": {"block_size": 4, "top_k": 1}}}


def seen(colour, vision):
    rgb = np.array(to_rgb(colour))
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return OKLAB @ np.cbrt(CONES @ (vision @ linear).clip(0, 1))


def looks(folder, losses):
    write_study(folder, losses, LOCAL)
    rankings = compare(results.find([folder])).rankings
    return style.styles([arm for ranking in rankings for arm in ranking.arms], ["mha"])


@pytest.mark.parametrize(("arms", "normal", "dichromat"), [(4, 0.18, 0.13), (16, 0.13, 0.08)])
def test_colours_lie_far_apart_for_every_reader(tmp_path, arms, normal, dichromat):
    names = ["mha", "local", *(f"arm{n}" for n in range(arms - 1))]
    colours = [look["color"] for look in looks(tmp_path, dict.fromkeys(names, (2,))).values()]
    assert len(colours) == arms + 1
    for name, vision in VISIONS.items():
        points = [seen(colour, vision) for colour in [*colours, "white"]]
        nearest = min(np.linalg.norm(a - b) for a, b in combinations(points, 2))
        assert nearest > (normal if name == "normal" else dichromat), name


def test_looks_do_not_follow_scores_and_differ_even_without_colour(tmp_path):
    names = ["mha", *(f"arm{n}" for n in range(19))]
    rising = looks(tmp_path / "a", {name: [2 + n] for n, name in enumerate(names)})
    assert rising == looks(tmp_path / "b", {name: [30 - n] for n, name in enumerate(names)})
    assert rising["mha"]["color"] == "#111111"
    assert rising["published"] == rising["published"]
    assert len({(look["marker"], look["linestyle"]) for look in rising.values()}) == 21


def test_the_rings_follow_the_tables_front_and_not_the_means(tmp_path):
    write_study(tmp_path, {"mha": [2.0], "x": [2.1], "y": [2.2]})
    comparison = compare(results.find([tmp_path]))
    ranking, ax = comparison.rankings[0], Figure().subplots()
    for arm in ranking.arms:
        arm.on_front = arm.name != "x"
    Canvas(ax, Panel("points", front=True), comparison, ranking, style.Looks()).points()
    assert (ax.lines[-1].get_label(), list(ax.lines[-1].get_ydata())) == ("front", [2.0, 2.2])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    own = {"differences": [{"kind": "curves", "x": "flops"}]}
    write_study(folder, {"mha": [2.0, 2.1], "a_b": [1.5, 1.6002]}, figures=own)
    return zoo.compare(folder).write().parent


def test_the_page_opens_with_the_finding_and_keeps_the_studys_own_figure(report):
    page = (report / "report.html").read_text()
    assert page.index("a_b is better") < page.index("<img") < page.index("<table")
    assert page.count("<img") == 2


def test_pdf_fonts_are_embedded_as_truetype(report):
    files = sorted(report.glob("*.pdf"))
    assert [file.stem for file in files] == ["differences-all", "differences"]
    for content in (file.read_bytes() for file in files):
        assert b"/FontFile2" in content
        assert b"/Type3" not in content


def test_the_latex_table_has_the_verdicts_and_the_cache_in_bytes(report):
    tex = (report / "arms.tex").read_text()
    header, best, _ = (row.split(" & ") for row in re.findall(r"(.*) \\\\\n", tex))
    cells = dict(zip(header, best, strict=True))
    assert (cells["arm"], cells["verdict"]) == (r"a\_b", "better")
    assert cells["difference"].startswith(r"$-$0.4999 $\pm$ ")
    assert (
        int(cells["cache (bytes/token)"])
        == 2 * zoo.compare(report.parent).arms["cache_per_token"][0]
    )
    assert r"\caption{Against mha in val loss, a\_b is better" in tex
    assert not (report / "fits.tex").exists()


def test_laws_get_a_table_for_each_kind_of_compute(tmp_path):
    losses = {f"{n}/mha": [3 * n**-0.25] for n in (1, 2, 3)}
    sizes = {key: {"trainer.max_steps": 1000 * int(key[0])} for key in losses}
    write_study(tmp_path, losses, sizes, figures={"laws": [{"kind": "scaling"}]})
    tex = latex.fits(compare(results.find([tmp_path])))
    assert len(re.findall(r"\nall & .* & 0\.250 \{\[\}0\.250, 0\.250\{\]\}", tex)) == 2


@pytest.mark.parametrize(
    ("name", "tex"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("5% & $1 #2", r"5\% \& \$1 \#2"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[1]\n\n--α", r"{[}1{]}  -{}-$\alpha$"),
    ],
)
def test_names_stay_text_in_latex(tmp_path, name, tex):
    write_run(tmp_path, "mha", 0, 2.0, label=name)
    written = latex.arms(compare(results.find([tmp_path])))
    assert f"\n{tex} & " in written
    assert name not in written


def test_tensorboard_opens_on_the_losses(lab, report):
    """It expands the first two groups of tags, sorted by character code."""
    lab.fit("run", "--config=moba")
    run, mean = (EventAccumulator(str(f)).Reload() for f in (lab.logs("run"), report / "mean/mha"))
    tags = sorted(run.Tags()["scalars"] + run.Tags()["images"] + mean.Tags()["scalars"])
    assert tags[:4] == ["Loss by tokens/train", "Loss by tokens/val", "Loss/train", "Loss/val"]
    for events, first, documented in (run, "Loss", ""), (mean, "Loss by tokens", "by_tokens/"):
        copy, loss = events.Scalars(f"{first}/val"), events.Scalars(f"{documented}val/loss")
        assert [(p.step, p.value) for p in copy] == [(p.step, p.value) for p in loss]
