"""Plugins without a package: `--plugin`, a study's `plugins`, and `zoo.register`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import zoo
from zoo import registered
from zoo.attention import plugin_files, registry
from zoo.attention.grouped import GQA, MQA
from zoo.attention.latent import MLA
from zoo.attention.router import Router
from zoo.cli import main
from zoo.kernels import Routing
from zoo.studies.judging import results
from zoo.studies.sweeping import folders, planning, slurm, study
from zoo.training import code, recipes, resolving

SHORT = "--trainer.max_steps=2"
SITE = zoo.Site(d_model=32, n_heads=4, head_dim=8)
IMPORTS = "import zoo\nfrom zoo.attention.grouped import MQA\n"
SCALED = f"""{IMPORTS}
from gains import GAIN

class ScaledMQA(MQA):
    def project(self, x, ctx):
        q, state = super().project(x, ctx)
        return q * GAIN, state
"""
CELL = f"""{IMPORTS}
import torch

GAIN, TABLE = 2.0, torch.ones(2)

class Backward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, q: q.clone())
    backward = staticmethod(lambda ctx, grad: grad / 2)

def scaled(q):
    return Backward.apply(q).clamp(max=9) * GAIN * TABLE[0]

class Mine(MQA):
    shift = 0

    def project(self, x, ctx):
        q, state = super().project(x, ctx)
        return scaled(q) + self.shift, state

zoo.register("mine", Mine)
"""


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def subclass(name):
    return f"{IMPORTS}class {name}(MQA): pass\n"


def run_cell(text):
    exec(text, names := {"__name__": "__main__"})
    return names


def source(name):
    return code.facts(resolving.parse("fit", ["--model.attention", name]).recipe)["source"]


def test_a_file_registers_its_own_concrete_classes_on_any_command(lab):
    others = """
from zoo.attention.router import Router
class Unfinished(zoo.Attention): pass
class _Base(MQA): pass
class KVShift2(_Base): pass
class Renamed(MQA): pass
zoo.register("better", Renamed)
class Nearest(Router):
    '''The latest blocks.

    Args:
        skip: Blocks to pass over.
    '''
    def __init__(self, site, routing, skip: int = 0):
        super().__init__(site, routing)
    def choose(self, *args): pass
"""
    before = set(registry.names())
    write("one.py", subclass("NormedMQA")), write("sub/two.py", IMPORTS + others)
    listed = lab.zoo("--plugin=one.py", "list", "nearest", "--plugin", "sub/two.py")
    assert set(registry.names()) - before == {"normed_mqa", "kv_shift2", "better"}
    assert "Blocks to pass over" in listed
    assert f"from the file {lab.folder / 'sub/two.py'}" in listed
    assert "\nnearest " in lab.zoo("list", "--plugin", "./sub/../one.py")
    assert registry.origin(registry.variant("normed_mqa")) == f"the file {lab.folder / 'one.py'}"
    assert registry.build_router("nearest", SITE, Routing(4, 2), {"skip": 1}).top_k == 2
    with pytest.raises(zoo.ZooError, match=r"router_args\.skp is not .* mean 'skip'"):
        registry.build_router("nearest", SITE, Routing(4, 2), {"skp": 1})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"gone.py": None}, "gone.py is not a file"),
        ({"mine.txt": ""}, "must end in .py"),
        ({"my.idea.py": subclass("A")}, "Rename the file"),
        ({"mine.py": "x = 1\n1 / 0"}, "(mine.py, line 2): ZeroDivisionError"),
        ({"mine.py": "x = 1\ndef"}, "(mine.py, line 2): invalid syntax"),
        ({"mine.py": "raise SystemExit"}, "(mine.py, line 1): SystemExit"),
        ({"mine.py": IMPORTS}, "defines no subclass"),
        ({"mine.py": "import zoo\nclass A(zoo.Attention): pass"}, "A lacks project"),
        ({"mine.py": subclass("Gqa")}, "taken by the package attention-zoo"),
        ({"mine.py": subclass("KVMix") + subclass("KvMix")}, "both 'kv_mix'"),
        ({"a.py": subclass("A"), "b.py": subclass("A")}, "taken by the file"),
        ({"a/mine.py": subclass("A"), "b/mine.py": subclass("B")}, "both be the module mine"),
        ({"json.py": subclass("A")}, "Python's own module json"),
        ({"yaml.py": subclass("A")}, "both be the module yaml"),
    ],
)
def test_a_file_that_cannot_serve_is_refused(lab, files, message):
    flags = [f"--plugin={name if t is None else write(name, t)}" for name, t in files.items()]
    assert message in lab.error("list", *flags)
    assert sys.modules["json"] is json


def test_two_folders_never_share_a_sibling(lab):
    for folder in "ab":
        write(f"{folder}/gains.py", "GAIN = 1")
        write(f"{folder}/{folder}.py", SCALED.replace("Scaled", folder))
    assert "both be the module gains" in lab.error("list", "--plugin=a/a.py", "--plugin=b/b.py")
    assert "needs a Python file" in lab.error("list", "--plugin")
    assert "Did you mean '--plugin'" in lab.error("list", "--plugins=a/a.py")


def test_a_run_goes_by_a_files_content_and_its_checkpoint_never_imports_it(lab):
    write("a/gains.py", "GAIN = 2"), write("a/mine.py", SCALED)

    def fit(file):
        return lab.fit("run", SHORT, "-c", "scaled_mqa", "--plugin", file, "--ckpt_path=last")

    fit("a/mine.py")
    lab.zoo("export", lab.checkpoint("run"), "exported")
    registered.ADDED.clear()
    for command in (
        ("generate", lab.checkpoint("run"), "--prompt=a"),
        ("fit", "--ckpt_path", lab.checkpoint("run")),
    ):
        assert f"add --plugin {lab.folder / 'a/mine.py'}" in lab.error(*command)
    with pytest.raises(zoo.ZooError, match="--plugin"):
        zoo.load("exported")
    assert zoo.compare("logs").arms["arm"].tolist() == ["scaled_mqa"]

    Path("a").rename("b"), Path("b/mine.py").rename("b/idea.py")
    assert "already finished" in fit("b/idea.py")
    write("b/gains.py", "GAIN = 3")
    assert "version_1" in fit("b/idea.py")
    assert lab.curve("run", "val/loss", 0) != lab.curve("run", "val/loss", 1)
    before = source("scaled_mqa")
    plugin_files.load(write("b/idea.py", SCALED.replace("q * GAIN", "q / GAIN")))
    assert source("scaled_mqa") != before


@pytest.mark.parametrize("command", ["validate --ckpt_path", "eval --data.path text.txt --"])
def test_scoring_says_that_the_plugin_was_edited_since_training(lab, command):
    (file := lab.folder / "scaled.py").write_text(source := f"{IMPORTS}class Scaled(MQA): pass\n")
    lab.fit("run", "--plugin", file, "--model.attention=scaled", SHORT)
    score = *command.split(), lab.checkpoint("run")
    main(["--plugin", str(file), *map(str, score)])
    assert "was edited" not in lab.capsys.readouterr().err
    file.write_text(source + "EDITED = 1\n")
    main(["--plugin", str(file), *map(str, score)])
    assert "code was edited after" in lab.capsys.readouterr().err


def test_a_file_that_is_edited_as_its_run_starts_is_not_recorded_as_having_run(lab):
    plugin_files.load(write("mine.py", subclass("Mine")))
    write("mine.py", subclass("Mine") + "Mine.edited = True")
    assert "edited while" in lab.error("fit", "-c", "small.yaml", "-c", "mine")
    assert not Path("logs").exists()


def test_register_replaces_its_own_names_and_no_others(install):
    install("theirs", subclass("A"), installed="A")
    first, second = (run_cell(CELL)["Mine"] for _ in range(2))
    assert registry.variant("mine") is second is not first
    zoo.testing.require("causality", "mine")
    for name, cls, message in (
        ("gqa", second, "taken by the package attention-zoo"),
        ("installed", second, "taken by the package theirs"),
        ("mine", int, "must be a subclass"),
        ("mine", Router, "does not define choose"),
        (second, "mine", "cannot be a plugin's name"),
    ):
        with pytest.raises(zoo.ZooError, match=message):
            zoo.register(name, cls)


def test_a_registered_class_counts_by_what_it_is_now(lab, install):
    def source_of(cell):
        run_cell(cell)
        return source("mine")

    first = source_of(CELL)
    reworded = CELL.replace("ctx):\n", "ctx):\n        '''Prose.'''\n\n") + "unrelated = 1"
    assert source_of(reworded) == first
    changes = [("2.0", "3.0"), ("ones", "zeros"), ("max=", "min="), ("/ 2", "* 2")]
    edited = [CELL.replace(*change) for change in changes]
    edited += [CELL + "GAIN = 4.0", CELL + "Mine.shift = 1", CELL.replace("MQA", "GQA")]
    assert len({first, *map(source_of, edited)}) == 1 + len(edited)

    install("both", subclass("A") + subclass("B"))
    named = (f"import both, zoo\nzoo.register('mine', both.{name})" for name in "AB")
    assert len(set(map(source_of, named))) == 2
    helper = write("site-packages/helps.py", "def scaled(q): return q")
    before = source_of(CELL + "from helps import scaled")
    write(helper, "def scaled(q): return -q")
    assert source("mine") != before
    del sys.modules["helps"]


def test_a_study_takes_files_and_registered_classes_to_its_workers(lab):
    write("ideas/gains.py", "GAIN = 2"), write("ideas/file.py", SCALED)
    shutil.copy("small.yaml", "ideas")
    spec = "plugins: [file.py]\nbase: small.yaml\narms: [scaled_mqa, mine]\nseeds: 1"
    write("ideas/s.yaml", spec)
    names, short = run_cell(CELL), {"trainer.max_steps": 2}
    runs = zoo.sweep("ideas/s.yaml", short).runs
    assert runs["status"].tolist() == ["finished"] * 2
    timed = next(Path("logs/s/mine").rglob("serving.json"))
    measured = timed.read_text()
    assert "decode_tokens_per_s" in measured

    def states():
        return zoo.sweep("ideas/s.yaml", short, dry_run=True)["state"].tolist()

    assert states() == ["done", "done"]
    names["GAIN"] = 3.0
    assert states() == ["done", "stale"]
    write("ideas/gains.py", "GAIN = 3")
    assert states() == ["stale", "stale"]
    registered.ADDED.clear()
    assert len(zoo.compare("logs/s", serving=True).arms) == 2
    assert timed.read_text() == measured


def test_a_plugin_file_reaches_a_submitit_worker_as_it_was_planned(lab):
    write("ideas/gains.py", "GAIN = 2"), write("ideas/file.py", SCALED)
    write("s.yaml", "plugins: ideas/file.py\nbase: small.yaml\narms: [scaled_mqa]\nseeds: 1")
    loaded = study.load("s.yaml")
    trials = planning.plan_runs(loaded, [{"trainer.max_steps": 2}])
    with folders.claimed(loaded, trials, keep_optimizer=True) as (tasks, _):
        slurm.submit(tasks, Path("logs/s"), {}, cluster="local")[0].result()
    assert tasks[0].done()
    write("ideas/gains.py", "GAIN = 3")
    with pytest.raises(SystemExit):
        tasks[0]()
    assert "Since the sweep began" in (tasks[0].run.logs / results.ERROR).read_text()


def test_a_class_that_cannot_reach_another_process_is_refused_before_any_work(lab):
    run_cell(CELL + "import threading\nMine.lock = threading.Lock()")
    write("s.yaml", "base: small.yaml\narms: [gqa, mine]")
    with pytest.raises(zoo.ZooError, match="cannot be sent there"):
        zoo.sweep("s.yaml")
    with pytest.raises(zoo.ZooError, match="cannot be sent there"):
        zoo.fit("small.yaml", "mine", {"trainer.devices": 2})
    assert not Path("logs").exists()


def test_a_plugin_and_a_recipe_of_one_name_must_be_told_apart(lab):
    write("mine.py", subclass("Hybrid"))
    write("s.yaml", "plugins: [mine.py]\nbase: small.yaml\narms: [gqa, hybrid]")
    for command in (("fit", "-c", "hybrid", "--plugin=mine.py"), ("sweep", "s.yaml")):
        refusal = lab.error(*command)
        assert "zoo:hybrid" in refusal
        assert "--model.attention hybrid" in refusal
    model = resolving.parse("fit", ["--model.attention=hybrid", "-c", "zoo:hybrid"]).recipe["model"]
    assert (model["attention"], model["routing"]["full_after"]) == ("hybrid", 0.9)
    assert recipes.load("zoo:hybrid") in study.load("moba_hybrid").groups[0].arms["hybrid"]
    assert "already a recipe" in lab.error("new", "muon")


class Gained(MLA):
    """MLA with a gain.

    Args:
        kv_rank: Said again, and better.
    """

    def __init__(self, site, gain: float = 1.0, **options):
        super().__init__(site, q_rank=8, **options)


class Popping(GQA):
    def __init__(self, site, **options):
        self.gain = options.pop("gain", 1)
        super().__init__(site, **options)


class Keeping(MQA):
    def __init__(self, site, **options):
        super().__init__(site)


def test_a_subclass_has_the_options_that_it_passes_on(lab):
    for cls in (Gained, Popping, Keeping):
        zoo.register(cls.__name__.lower(), cls)
    assert list(registry.options(Gained)) == [
        "gain",
        "kv_rank",
        "rope_dim",
        "scale_latents",
        "value_dim",
        "norm_latents",
    ]
    listed = lab.zoo("list", "gained")
    assert "Said again, and better" in listed
    assert "Width of the shared rotary key" in listed
    assert registry.build("gained", SITE, {"kv_rank": 24}).kv_rank == 24
    assert registry.build("popping", SITE, {"gain": 2, "kv_heads": 2}).gain == 2
    registry.build("keeping", SITE, {"anything": 1})
    for name, args, message in (
        ("gained", {"kv_rnk": 8}, "Did you mean 'kv_rank'"),
        ("gained", {"kv_rank": "wide"}, "kv_rank must be int"),
        ("gained", {"q_rank": 16}, "q_rank is not an option"),
        ("popping", {"kv_head": 2}, "Did you mean 'kv_heads'"),
    ):
        with pytest.raises(zoo.ZooError, match=message):
            registry.build(name, SITE, args)
