from pathlib import Path

import pytest

from zoo.studies.judging import results
from zoo.studies.sweeping import planning, study, values
from zoo.training.experiment import Experiment

GROUPS = "groups: {small: {}, large: {base: {model.n_layers: 3}, arms: [gqa]}}\n"
CALLBACK = "{trainer.callbacks: [{class_path: lightning.pytorch.callbacks.LearningRateMonitor}]}"
TWO_SETS = "{data.val: {code: text.txt, prose: small.yaml}}"


def write(text, base="{}"):
    Path("s.yaml").write_text(f"base: [small.yaml, {base}]\narms: [mha, moba]\nseeds: 1\n{text}")


def panel(keys):
    return f"figures: {{f: {{kind: {keys}}}}}"


@pytest.mark.parametrize(
    ("text", "base", "message"),
    [
        ("metric: val/los", "{}", "Did you mean 'val/loss'"),
        ("metric: val/accuracy", "{}", "not a scalar that the runs log"),
        ("metric: test/loss", "{}", "Only a study with learning_rates"),
        ("metric: val/cod/loss", TWO_SETS, "Did you mean 'val/code/loss'"),
        (
            "metric: val/code/loss\nlearning_rates: [1e-3]",
            "{data: {val: {code: a, b: b}, test: {x: x, y: y}}}",
            "'test/code/loss' is not",
        ),
        (panel("curves, x: parameters"), "{}", "one of tokens, flops, seconds"),
        (panel("curves, join: true"), "{}", "'join' is not a key of a curves panel"),
        (panel("curves, y: flops"), CALLBACK, "'flops' is not a scalar"),
        (panel("curves, y: test/loss") + "\nlearning_rates: [1e-3]", "{}", "only at the end"),
        (panel("curves, log: z"), "{}", "x, y or xy"),
        (panel("curves, skip: 10"), "{}", "a share of training"),
        (panel("points, x: flop"), "{}", "Did you mean 'flops'"),
        (panel("points, y: model.attention"), "{}", "not a number"),
        (panel("points, x: model.routing.topk"), CALLBACK, "Did you mean 'model.routing.top_k'"),
        (panel("differences, y: val/perplexity"), "{}", "'y' is not a key"),
        (panel("differences, log: x"), "{}", "'log' is not a key"),
        (panel("positions, relative: true, log: y"), "{}", "below zero"),
        (panel("published, source: a"), "{}", "needs values or laws"),
        (panel("published, source: a, values: {b: 1}, y: val/ppl"), "{}", "'val/ppl' is not"),
        (GROUPS + panel("scaling, group: small"), "{}", "'group' is not a key"),
        (GROUPS + panel("curves, group: larg"), "{}", "Did you mean 'large'"),
        (GROUPS + panel("points, levels: [gqa]"), "{}", "not an arm of small"),
    ],
)
def test_a_name_that_would_have_no_effect_is_refused(lab, text, base, message):
    write(text, base)
    assert message in lab.error("sweep", "s.yaml", "--dry-run")


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ("metric: val/code/loss", TWO_SETS),
        ("metric: val/accuracy", "{data.path: 'probe:recall'}"),
        ("metric: lr-AdamW", CALLBACK),
        (panel("curves, x: seconds"), "{}"),
        (panel("points, x: model.routing.block_size, y: model.ffn_dim"), "{}"),
        (panel("points, y: test/perplexity") + "\nlearning_rates: [1e-3]", "{}"),
        (GROUPS + panel("scaling, arms: [gqa]"), "{}"),
    ],
)
def test_a_name_that_the_runs_will_have_is_accepted(lab, text, base):
    write(text, base)
    assert "runs: about" in lab.zoo("sweep", "s.yaml", "--dry-run")


def test_a_set_that_the_data_lacks_stops_the_sweep_before_it_trains(lab):
    write("metric: val/code/loss")
    assert "'val/code/loss' is not" in lab.error("sweep", "s.yaml")
    assert not Path("logs").exists()


def test_arms_and_groups_may_be_named_by_numbers(lab):
    figure = panel("points, group: 2, arms: [64]")
    Path("s.yaml").write_text(f"arms: {{64: mha}}\ngroups: {{1: {{}}, 2: {{}}}}\n{figure}")
    assert study.load("s.yaml").figures == {"f": [{"kind": "points", "group": "2", "arms": ["64"]}]}


@pytest.mark.parametrize("path", ["text.txt", "probe:passkey"])
def test_the_names_on_offer_are_those_of_a_real_run(lab, path):
    write("", f"{{data: {{path: '{path}', seq_len: 72}}}}")
    recipe = planning.plan_runs(study.load("s.yaml"), dry=True)[0].recipe
    tags, settings = values.offered([Experiment(recipe)], dry=False)
    lab.fit("real", "--model.attention=mha", f"--data.path={path}", "--data.seq_len=72")
    (run,) = results.find(["logs"])
    logged = {tag for line in run.logged.values() for tag in line} - {"step"}
    assert logged <= tags
    unscored = ("test", "val_by_position") if path != "text.txt" else "test"
    assert {tag for tag in tags if not tag.startswith(unscored)} <= logged
    assert {*values.COSTS, *settings} - run.facts.keys() == {
        "cache_per_device",
        "cache_bytes_per_device",
        "decode_tokens_per_s",
    }
