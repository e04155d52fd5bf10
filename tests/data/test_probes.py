import pytest
import torch

from zoo.data.datamodule import TextData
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
        ("probe:passkey:x", {}, "needs a size"),
        ("probe:recall", {"tokenizer": "bpe:300"}, "takes no other"),
    ],
)
def test_bad_probes(path, options, message):
    with pytest.raises(ZooError, match=message):
        TextData(path, seq_len=64, **options)
