"""Hybrids and learned routers through the commands: fit, resume, score, load, compare and sweep."""

import pytest
import torch

import zoo
from tests.helpers import ROOT
from zoo.training import resolving

HYBRID = """
model:
  conv: 2
  layers:
    - {window: 8, sink: true}
    - {attention: mla, routing: {router: narrow_router, router_args: {width: 4}, top_k: 2}}
"""
ROUTER = "--plugin", ROOT / "examples/one_file/narrow_router.py"


def test_a_hybrid_with_a_learned_router(lab):
    (lab.folder / "mixed.yaml").write_text(HYBRID)
    printed = lab.fit("run", "--config=mixed.yaml", "--checkpoint.every_steps=4", *ROUTER)
    record = lab.record("run")
    routed = "mla, conv 2, narrow_router router, width=4, top-2 of 16-blocks"
    assert record["label"] == f"(gqa, window 8, sink, conv 2) + ({routed})"
    assert list(record["kernels"]) == ["gqa, window 8, sink, conv 2", routed]
    assert f"torch for {routed}" in printed
    assert list(record["plugin_files"]) == ["router 'narrow_router'"]
    assert [step for step, _ in lab.curve("run", "train/auxiliary/ranking")] == [3, 6, 9, 10]

    lab.zoo("fit", "--ckpt_path", lab.checkpoint("run", stem="step-4"))
    model, resumed = (zoo.load(lab.checkpoint("run", version)) for version in (0, 1))
    torch.testing.assert_close(model.state_dict(), resumed.state_dict(), atol=0, rtol=0)
    longer = resolving.parse(
        "validate", [f"--ckpt_path={lab.checkpoint('run')}", "--data.seq_len=512"]
    )
    assert longer.recipe["model"]["layers"][1]["routing"]["block_size"] == 16

    lab.zoo("export", lab.checkpoint("run"), "shared")
    assert zoo.load("shared").generate([[1, 2]], 40, temperature=0) == model.generate(
        [[1, 2]], 40, temperature=0
    )
    assert not any(".router." in name for name in zoo.load("shared", routing=None).state_dict())

    lab.fit("plain")
    arms = zoo.compare("logs").arms
    assert len(arms) == 2
    assert not arms["apart"].any()


def test_later_recipes_replace_a_pattern_only_if_it_leaves_them_no_layer(lab):
    def model(*overlays):
        return resolving.resolve("fit", resolving.recipe_parser().overlays(overlays)).recipe[
            "model"
        ]

    named, open_ended = ["mqa", "mha"], [{"window": 8}, "mha"]
    assert model("quickstart", {"model.layers": named})["layers"] == named
    assert model({"model.layers": named}, "mla")["layers"] is None
    assert model({"model.layers": open_ended}, "mla")["layers"] == open_ended
    routed = {"model.layers": [{"routing.top_k": 2}, "mla"], "model.attention_args.bias": True}
    assert model(routed)["layers"][0] == {"routing": {"top_k": 2}}
    assert model(routed, {"model.routing": None})["layers"][0] == {"routing": None}
    assert (
        model(routed, {"model.layers": ["mla"], "model.attention": "gqa"})["attention_args"] == {}
    )


def test_a_studys_options_and_control_follow_its_patterns(lab):
    (lab.folder / "study.yaml").write_text(
        "{base: [small.yaml, {model.attention_args.kv_rank: 8}], seeds: 1, control: 8,"
        " arms: {mixed: {model.layers: [gdn, mla]}}}"
    )
    planned = zoo.sweep("study.yaml", dry_run=True)
    assert planned["cache_per_token"].iloc[1] == 2 * (8 + 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.window=64"], "full attention under another name"),
        (["--model.layers=[gqa, {attention: moba, routing: {top_k: 4}}]"], "keeps every block"),
        (["--model.layers=[gqa, {attention: mla, attention_args: {kv_rnk: 8}}]"], "'kv_rank'"),
        (["--model.routing.width=4"], "model.routing.router_args"),
        (["--model.routing={router: narrow_router, full_after: 0.5}"], "without gradients"),
    ],
)
def test_refusals(lab, flags, message):
    assert message in lab.error("fit", "--config=small.yaml", *flags, *ROUTER)


def test_a_run_names_the_delta_rules_back_end(lab):
    printed = lab.fit("run", "--model.attention=gdn", "--trainer.max_steps=2")
    assert "torch for the delta rule (not fla: " in printed
    assert lab.record("run")["kernels"]["the delta rule"]["name"] == "torch"
