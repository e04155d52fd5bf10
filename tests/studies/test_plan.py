from pathlib import Path

import pytest
import torch

import zoo
from zoo.attention.grouped import MQA
from zoo.studies.sweeping import planning, study
from zoo.training import recipes
from zoo.training.settings import recipe_parser

STUDIES = "kv_designs", "moba_granularity", "moba_hybrid", "moba_scaling", "eg_mla"


def planned(text, *flags):
    Path("study.yaml").write_text(f"base: small.yaml\nseeds: 1\n{text}")
    return {
        t.arm: t
        for t in planning.plan_runs(
            study.load("study.yaml"), *recipe_parser().split(flags), dry=True
        )
    }


@pytest.mark.parametrize("name", STUDIES)
def test_every_scale_has_a_dry_run_without_a_corpus(lab, name):
    scales = recipes.read(recipes.bundled("studies")[name])["scales"]
    assert {"cpu", "gpu", "paper"} <= scales.keys()
    printed = {scale: lab.zoo("sweep", name, "--scale", scale, "--dry-run") for scale in scales}
    assert all("block-local" in text for text in printed.values())
    assert not Path("logs").exists()
    published = {
        "kv_designs": ["2,872,593,408", "2,872,052,736", "2,873,220,096", "98.3B"],
        "moba_hybrid": ["30B"],
        "moba_granularity": ["27.4B"],
        "moba_scaling": ["10.8B", "15.3B", "20.6B", "27.4B", "36.9B"],
        "eg_mla": [f"{2 * 3840:,}", f"{2 * 1536 + 4:,}"],  # bytes of bf16, and of the token's id
    }
    assert all(figure in printed["paper"] for figure in published[name])


def test_a_grid_crosses_the_arms_and_the_control_follows_the_baseline(lab):
    plans = planned("arms: [mqa, mha]\ngrid: {model.n_layers: [1, 3]}\nbaseline: mha\ncontrol: 8")
    assert len(plans) == 5
    assert plans["mqa, n_layers=3"].cost.cache_per_token == 3 * 2 * 8
    control = plans["block-local"].recipe["model"]
    assert (control["attention"], control["n_layers"], control["routing"]["top_k"]) == ("mha", 1, 1)


def test_arms_are_matched_by_flops_or_by_parameters(lab):
    plans = planned("arms: [mha, mlra4, moba]\nmatch: flops", "--trainer.max_steps", "1000")
    assert plans["mlra4"].tokens < plans["mha"].tokens < plans["moba"].tokens
    assert all(t.flops == pytest.approx(plans["mha"].flops, rel=1e-3) for t in plans.values())
    for match, close in (("", False), ("match: parameters", True)):
        a, b = planned(f"arms: [mha, mqa]\n{match}", "--model.ffn_dim", "64").values()
        assert (abs(a.cost.parameters - b.cost.parameters) <= 4 * 3 * 32 * 2) == close


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arm: [mha]", "Did you mean 'arms'"),
        ("seeds: 2", "nothing to compare"),
        ("arms: [mha]\nseeds: [1, 1]", "different whole numbers"),
        ("arms: [mha]\nseeds: 1000000000000", "1,000,000,000,000 runs"),
        (f"grid: {{{', '.join(f'k{n}: [1, 2, 3]' for n in range(30))}}}", "may have 1,000"),
        ("grid: {optimizer.lr: 3e-4}", "takes a list"),
        ("grid: {optimiser.lr: [3e-4]}", "Did you mean 'optimizer.lr'"),
        ("arms: [mha]\nbaseline: mla", "not an arm"),
        ("arms: {a: mha, b: {model.attention_args.kv_heads: 3}}", "study/b: attention_args"),
        ("arms: {a: mha, b: {model.routing.top_k: 9}}", "keeps every block"),
        ("arms: {a: mha, b: mha}", "the same run"),
        ("arms: {a: {seed_everything: 3}}", "under `seeds`"),
        ("arms: [mha]\nfigures: {f: {kind: pie}}", "needs a kind"),
        ("arms: [mha]\nfigures: {f: {kind: points, levels: [mla]}}", "'mla' is not an arm"),
        ("arms: [mha]\nfigures: {f: {kind: published}}", "need a source"),
    ],
)
def test_a_wrong_study_is_refused_before_any_run(lab, text, message):
    Path("study.yaml").write_text(f"base: small.yaml\n{text}")
    assert message in lab.error("sweep", "study.yaml")
    assert not Path("logs").exists()


def test_matching_leaves_the_baseline_alone_at_every_rate(lab):
    plans = planned("arms: [mha, mqa]\nmatch: parameters\nlearning_rates: [1e-3, 2e-3]")
    assert plans["mha"].rate == 2e-3
    assert plans["mha"].recipe["model"]["ffn_dim"] == "match"


def test_muon_must_take_all_arms_by_head_or_none(lab):
    class Silent(MQA):
        def __init__(self, site):
            super().__init__(site)
            self.q = torch.nn.Linear(site.d_model, site.n_heads * site.head_dim, bias=False)

    zoo.register("silent", Silent)
    study_text, muon = "arms: [silent, mha]", "--optimizer.name=muon"
    with pytest.raises(zoo.ZooError, match="silent does not say which heads are in q"):
        planned(study_text, muon)
    assert len(planned(study_text, muon, "--optimizer.by_head=false")) == 2
    assert len(planned("arms: [silent]\ncontrol: 8", muon)) == 2
