"""The real harness, on local task files, against its own transformers back end."""

import json
from pathlib import Path

import pytest
import yaml

import zoo
from tests.interop.llamas import write_llama

FACTS = [
    ("the capital of france is", ["paris", "rome", "a small village by the sea"]),
    ("one two three four", ["five", "nine"]),
    ("after a long day of work in the fields the farmer went home and fell", ["up", "asleep"]),
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question}} {{choices[0]}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [" six", "e"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture
def tasks(tmp_path):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in FACTS]
    (data := tmp_path / "facts.jsonl").write_text("\n".join(rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "sets")},
        "test_split": "test",
        "doc_to_text": "question",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.dump({"task": name, **shared, **task}))
    return [str(tmp_path / f"{name}.yaml") for name in TASKS]


def evaluate(back_end, tasks):
    """Each metric, and every response."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    report = simple_evaluate(back_end, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    responses = []
    for name in TASKS:
        for sample in report["samples"][name]:
            for (response,) in sample["resps"]:
                responses += response if isinstance(response, tuple) else [response]
    return metrics_of(report["results"]), responses


def metrics_of(results):
    named = {name: f"{task['metric_list'][0]['metric']},none" for name, task in TASKS.items()}
    return {name: results[name][metric] for name, metric in named.items()}


def assert_same_scores(ours, theirs, tokenizer, tasks, seq_len):
    from lm_eval.models.huggingface import HFLM

    from zoo.interop.harness import HarnessModel

    metrics, responses = evaluate(HarnessModel(ours, seq_len, batch_size=4), tasks)
    want = evaluate(HFLM(theirs, tokenizer=tokenizer, max_length=seq_len, batch_size=4), tasks)
    assert responses == pytest.approx(want[1], abs=1e-3)
    assert metrics == pytest.approx(want[0], abs=1e-4)
    assert any(responses[-len(FACTS) :]), "some text must have been generated"
    return metrics, responses


def test_smollm2_scores_as_it_does_through_transformers(smollm2, tasks):
    # Short enough that contexts are cut, and that the longest text needs two windows.
    assert_same_scores(*smollm2, tasks, seq_len=12)


def test_the_command_with_a_model_that_expects_a_start_token(lab, tasks):
    from transformers import PreTrainedTokenizerFast

    theirs = write_llama(Path("llama"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file="llama/tokenizer.json", bos_token="<s>", eos_token="</s>"
    )
    want, _ = assert_same_scores(zoo.load("llama"), theirs, tokenizer, tasks, seq_len=48)
    command = "eval", "llama", "--device=cpu", "--tasks"
    report = json.loads(lab.zoo(*command, ",".join(tasks), "--json"))
    assert metrics_of(report["tasks"]) == pytest.approx(want, abs=1e-4)
    assert f"{want['rolling']:.4f}" in lab.zoo(*command, tasks[1])
    assert "max_gen_toks leaves no room" in lab.error(*command, tasks[2], "--data.seq_len=6")
    assert "answer leaves no room" in lab.error(*command, tasks[0], "--data.seq_len=6")
    Path("facts.jsonl").unlink()
    assert "cannot run" in lab.error(*command, tasks[0])


def test_a_tasks_sampling_settings_apply_or_are_refused(llama):
    from lm_eval.api.instance import Instance

    from zoo.interop.harness import HarnessModel

    back_end = HarnessModel(zoo.load(llama), seq_len=48)

    def answers(*settings):
        args = [("one two", {"max_gen_toks": 8, **each}) for each in settings]
        return back_end.generate_until([Instance("generate_until", {}, a, 0) for a in args])

    hot = {"do_sample": True, "temperature": 9.0}
    greedy, likeliest, *drawn = answers({}, hot | {"top_k": 1}, *[hot | {"top_k": 0}] * 4)
    assert greedy == likeliest
    assert len(set(drawn)) > 1
    with pytest.raises(zoo.ZooError, match="num_beams"):
        answers({"num_beams": 4})


def test_an_answer_that_merges_with_its_context_is_scored_by_the_merged_token(llama):
    from lm_eval.api.instance import Instance

    from zoo.interop.harness import HarnessModel

    spec = json.loads((llama / "tokenizer.json").read_text())
    spec["model"]["vocab"]["at"] = spec["model"]["vocab"].pop("z")
    spec["model"]["merges"] = ["a t"]
    (llama / "tokenizer.json").write_text(json.dumps(spec))
    back_end = HarnessModel(zoo.load(llama), seq_len=48)

    def scores(*pairs):
        return back_end.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])

    merged = scores(("ca", "t"), ("ca", "ts"))
    assert merged == scores(("c", "at"), ("c", "ats"))
    assert all(log_p < -0.1 for log_p, _ in merged)
    for nothing in ("", "Ω"):  # this tokenizer drops letters that it lacks
        with pytest.raises(zoo.ZooError, match=f"'{nothing}' has no tokens"):
            scores(("ca", nothing))


def test_short_texts_are_not_padded_to_a_long_one(llama):
    from zoo.interop.harness import HarnessModel

    back_end, counted = HarnessModel(zoo.load(llama), seq_len=200), []
    requests = [(None, [n] * length, [3]) for n, length in enumerate([1, 200, 2, 1], 4)]
    alone = [back_end._loglikelihood_tokens([each])[0][0] for each in requests]
    back_end.model.embedding.register_forward_hook(lambda _, x, __: counted.append(x[0].numel()))
    assert [log_p for log_p, _ in back_end._loglikelihood_tokens(requests)] == pytest.approx(alone)
    assert sum(counted) < 2 * 200 + 10
