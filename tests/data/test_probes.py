import zlib
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

from zoo.data.datamodule import TextData
from zoo.data.probes import Probe, ProbeWindows
from zoo.errors import ZooError


def first(loader):
    return next(iter(loader))


def test_recall_asks_for_the_values_of_earlier_keys():
    batch = first(TextData("probe:recall:5", seq_len=41, batch_size=16).val_dataloader()[0])
    for tokens, targets in zip(batch["tokens"].tolist(), batch["targets"].tolist(), strict=True):
        pairs = dict(zip(tokens[:10:2], tokens[1:10:2], strict=True))
        assert len(pairs) == 5
        assert targets == [-100] * 20 + [pairs[key] for key in tokens[20:]]
    assert len(batch["tokens"].unique(dim=0)) == 16


def rows(spec, length, name="val/val", count=400):
    """Each row's listed tokens, and its questions, each as its last two tokens and its answer."""
    batch = ProbeWindows(Probe.parse(f"probe:{spec}", length), name)[np.arange(count)]
    for tokens, targets in zip(batch["tokens"].tolist(), batch["targets"].tolist(), strict=True):
        asked = [(*tokens[n - 1 : n + 1], x) for n, x in enumerate(targets) if x >= 0]
        assert max(targets[: length // 2]) < 0
        yield [token for token in tokens[: length // 2] if token], asked


def entries(listed, width):
    return [listed[n : n + width] for n in range(0, len(listed), width)]


def score(solver, *which):
    right = [solver(listed, a, b) == x for listed, asked in rows(*which) for a, b, x in asked]
    return sum(right) / len(right)


def commonest(values):
    return Counter(values).most_common(1)[0][0]


def values_of(listed, key):
    return [value for name, value in entries(listed, 2) if name == key]


def last_value(listed, _, key):
    return values_of(listed, key)[-1]


def by_both_parts(listed, row, column):
    (value,) = [value for *key, value in entries(listed, 3) if key == [row, column]]
    return value


def by_part(part):
    return lambda listed, *key: commonest(e[2] for e in entries(listed, 3) if e[part] == key[part])


def walk(listed, _, key):
    while following := values_of(listed, key):
        (key,) = following
    return key


def any_value(listed, *_):
    return commonest(token for token in listed if token > 127)


def nearest_value(listed, _, key):
    return min((abs(n - listed.index(key)), x) for n, x in enumerate(listed) if x > 127)[1]


# A probe, its length, its solver, chance, and what shortcuts score.
TASKS = [
    ("recall:32", 128, last_value, 1 / 64, {lambda listed, *_: commonest(listed[1::2]): 0.08}),
    ("recall:200", 800, last_value, 1 / 127, {lambda listed, *_: commonest(listed[1::2]): 0.03}),
    (
        "overwrite:10:3",
        128,
        last_value,
        1 / 32,
        {
            lambda listed, _, key: values_of(listed, key)[0]: 0.03,
            lambda listed, _, key: max(values_of(listed, key)): 0.35,
            lambda listed, *_: commonest(listed[:-21:-2]): 0.16,
            lambda listed, *_: listed[-1]: 0.13,
        },
    ),
    ("compound:16", 96, by_both_parts, 1 / 32, {by_part(0): 0.30, by_part(1): 0.30}),
    ("hops:4:2", 48, walk, 1 / 32, {last_value: 0, any_value: 0.29, nearest_value: 0.27}),
    ("hops:8:3", 147, walk, 1 / 48, {last_value: 0, any_value: 0.18, nearest_value: 0.14}),
]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task[0])
def test_answers_follow_from_the_input_and_from_no_shortcut(task):
    spec, length, solver, chance, shortcuts = task
    count = 30_000 // length
    train, val = (list(rows(spec, length, name, count)) for name in ("train", "val/val"))
    assert score(solver, spec, length, "train", count) == 1
    assert score(solver, spec, length, "val/val", count) == 1
    for shortcut, wanted in shortcuts.items():
        assert score(shortcut, spec, length, "val/val", count) == pytest.approx(wanted, abs=0.02)
    # What training's rows said about a question is no help with validation's.
    learnt = {key: x for _, asked in train for _, key, x in asked}
    by_heart = score(lambda _, __, key: learnt.get(key), spec, length, "val/val", count)
    assert by_heart == pytest.approx(chance, abs=0.015)
    assert len({tuple(listed) for listed, _ in val}) == count
    assert not any(listed == other for (listed, _), (other, _) in product(train, val))
    (full,) = {len(listed) for listed, _ in val}
    assert min(len(listed) for listed, _ in train) < full / 2


def test_training_asks_for_every_number_of_hops_and_validation_for_the_most():
    def hops(listed, key):
        return 0 if key > 127 else 1 + hops(listed, last_value(listed, None, key))

    for name, wanted in {"train": {1, 2, 3}, "val/val": {3}}.items():
        some = rows("hops:4:3", 72, name, 20)
        assert {hops(listed, key) for listed, asked in some for _, key, _ in asked} == wanted


@pytest.mark.parametrize("spec", ["recall:128", "overwrite:130:1", "hops:50:3", "hops:42:3"])
def test_every_id_is_in_the_vocabulary(spec):
    probe = Probe.parse(f"probe:{spec}", 900)
    tokens = ProbeWindows(probe, "val/val")[np.arange(50)]["tokens"]
    assert probe.tokenizer.vocab_size - 2 <= tokens.max() < probe.tokenizer.vocab_size


@pytest.mark.parametrize(
    ("spec", "length", "checksum"),
    [
        ("probe:recall", 64, 2627511056),
        ("probe:recall:5", 41, 356796410),
        ("probe:recall:127", 512, 13755110),
        ("probe:passkey:3", 100, 3163143741),
    ],
)
def test_the_first_probes_give_the_rows_that_stored_runs_had(spec, length, checksum):
    probe, found = Probe.parse(spec, length), 0
    for name, key in product(probe.splits, ("tokens", "targets")):
        found = zlib.crc32(ProbeWindows(probe, name)[np.arange(4090, 4100)][key].numpy(), found)
    assert found == checksum
    assert probe.fingerprint == f"probe:{probe.task}:{probe.sizes[0]} at {length} tokens"


def test_more_keys_than_bytes_bring_a_vocabulary_that_stays_with_the_model(lab):
    probe = "--data.path=probe:recall:130", "--data.seq_len=520", "--data.batch_size=1"
    probe += "--model.n_layers=1", "--trainer.max_steps=1", "--data.eval_tokens=520"
    lab.fit("run", *probe)
    assert lab.record("run")["data"]["vocab_size"] == 256 + 260 - 127
    assert "accuracy" in lab.zoo("validate", "--ckpt_path", lab.checkpoint("run"))
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("run"), "--trainer.max_steps=2")
    lab.fit("tuned", *probe, "--model.init_from", lab.checkpoint("run"))
    assert lab.record("tuned")["data"] == lab.record("run")["data"]


def test_the_passkey_lies_at_each_sets_depth_and_length():
    data = TextData("probe:passkey:3", seq_len=64, batch_size=4)
    loaders = dict(zip(data.val_names, data.val_dataloader(), strict=True))
    places = {
        "length_16_depth_000": (0, 13),
        "length_64_depth_050": (28, 61),
        "length_64_depth_100": (57, 61),
    }
    for name, batch in [
        *((n, first(loaders[n])) for n in places),
        (None, first(data.train_dataloader())),
    ]:
        for tokens, targets in zip(batch["tokens"], batch["targets"], strict=True):
            hidden, asked = (tokens == ord("#")).nonzero()[:, 0].tolist()
            assert name is None or (hidden, asked) == places[name]
            assert (targets >= 0).nonzero()[:, 0].tolist() == [asked, asked + 1, asked + 2]
            assert torch.equal(targets[targets >= 0], tokens[hidden + 1 : hidden + 4])


def test_validation_is_fixed_and_apart_from_training():
    one, other = (TextData("probe:recall", seq_len=64, seed=seed) for seed in (0, 1))
    assert torch.equal(
        first(one.val_dataloader()[0])["tokens"], first(other.val_dataloader()[0])["tokens"]
    )
    batches = (
        one.train_dataloader(),
        other.train_dataloader(),
        one.val_dataloader()[0],
        one.test_dataloader()[0],
    )
    assert len(torch.cat([first(loader)["tokens"] for loader in batches]).unique(dim=0)) == 32


def test_a_run_logs_accuracy_by_set(lab):
    lab.fit(
        "run",
        "--data.path=probe:passkey",
        "--trainer.max_steps=30",
        "--trainer.val_check_interval=30",
    )
    results = lab.record("run")["results"]
    by_set = [
        value
        for tag, value in results.items()
        if tag.startswith("val/length") and tag.endswith("accuracy")
    ]
    assert len(by_set) == 9
    assert 0.03 < results["val/accuracy"] == pytest.approx(sum(by_set) / 9)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("probe:recal", {}, "Did you mean 'recall'"),
        ("probe:recall:17", {}, "from 1 to 16"),
        ("probe:recall:4:2", {}, "as in probe:recall:PAIRS"),
        ("probe:overwrite:6", {}, "from 1 to 5"),
        ("probe:overwrite:1:17", {}, "needs a data.seq_len above 64"),
        ("probe:hops:4:0", {}, "1 or more"),
        ("probe:hops:3:4", {}, "from 1 to 2"),
        ("probe:passkey:x", {}, "needs a size"),
        ("probe:recall", {"tokenizer": "bpe:300"}, "takes no other"),
    ],
)
def test_bad_probes(path, options, message):
    with pytest.raises(ZooError, match=message):
        TextData(path, seq_len=64, **options)
