import json
import sys
from itertools import chain, islice, repeat
from types import SimpleNamespace

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule, Trainer

from zoo.data.batch import IGNORE
from zoo.data.datamodule import TextData
from zoo.data.loader import Loader
from zoo.errors import ZooError

ALL = {"val_share": 0, "test_share": 0}


def on_rank(data, rank=0, ranks=1, step=0, accumulated=1, done=0, batches=1000):
    data.trainer = SimpleNamespace(
        global_rank=rank,
        world_size=ranks,
        global_step=step,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
        accumulate_grad_batches=accumulated,
        overfit_batches=0,
        num_training_batches=batches,
        fit_loop=SimpleNamespace(batch_idx=done - 1),
    )
    return data


def steps(data, count):
    epochs = chain.from_iterable(repeat(data.train_dataloader()))
    return torch.stack([batch["tokens"] for batch in islice(epochs, count)])


def scored(batches):
    return [
        row[row != IGNORE].tolist() for b in batches for row in b["targets"] if row[0] != IGNORE
    ]


@pytest.fixture
def text(save, prose):
    return save("a.txt", prose(2400))


def test_a_pass_predicts_each_token_once(load, save):
    data = load(save("a.txt", bytes(range(30, 126))), batch_size=4, **ALL)
    batches = list(islice(data.train_dataloader(), 3))
    assert all(set(batch) == {"tokens", "targets"} for batch in batches)
    tokens, targets = (torch.cat([batch[key] for batch in batches]) for key in batches[0])
    assert tokens.dtype == targets.dtype == torch.int64
    assert tokens.flatten().sort().values.tolist() == list(range(30, 126))
    assert targets.equal(torch.where(tokens == 125, 255, tokens + 1))


def test_samples_depend_only_on_seed_and_index(load, text):
    expected = steps(load(text), 150)
    assert steps(load(text, batch_size=4), 300).flatten().equal(expected.flatten())
    assert steps(load(text, num_workers=2, micro_batch_size=1), 5).equal(expected[:5])
    ranks = [steps(on_rank(load(text), rank, 2, step=70), 80) for rank in range(2)]
    assert torch.cat(ranks, dim=1).equal(expected[70:])
    assert not steps(load(text, seed=1), 5).equal(expected[:5])


def test_every_step_is_whole_wherever_an_epoch_starts_or_ends(load, text):
    expected = steps(load(text, batch_size=12), 8)[5:]
    data = on_rank(load(text, batch_size=3), step=5, accumulated=4, done=2, batches=9)
    batches = [batch["tokens"] for batch in data.train_dataloader()]
    assert list(map(len, batches)) == [3, 9, 3, 3, 3, 3, 12]
    assert torch.cat(batches).equal(expected.flatten(0, 1))


def test_an_epoch_is_a_pass_and_leaves_the_global_generator_alone(load, text):
    data, before = load(text), torch.get_rng_state()
    assert len(data.train_dataloader()) == (data.train_tokens - 1) // 8 // 8
    steps(data, 2)
    list(data.val_dataloader()[0])
    assert torch.get_rng_state().equal(before)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(())), [], 0

    def training_step(self, batch):
        self.seen.append(batch["tokens"])
        return self.weight.square()

    def validation_step(self, batch):
        self.validated += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, ALL])
def test_a_resumed_trainer_goes_on_where_it_stopped(settings, load, text, tmp_path):
    model, checkpoint = Recorder(), None
    for max_steps in (4, 10):
        trainer = Trainer(
            accelerator="cpu",
            max_steps=max_steps,
            val_check_interval=3,
            check_val_every_n_epoch=None,
            use_distributed_sampler=False,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(model, load(text, batch_size=32, **settings), ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    assert torch.stack(model.seen).equal(steps(load(text, batch_size=32, **settings), 10))
    assert bool(model.validated) == (settings != ALL)


@pytest.mark.parametrize("length", [1, 8, 37, 300])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_score_each_held_out_token_once_in_as_many_batches(length, ranks, load, save, text):
    val = bytes(32 + i % 90 for i in range(length))
    data = load(text, val=save("v.txt", val), micro_batch_size=3)
    batches = [list(on_rank(data, rank, ranks).val_dataloader()[0]) for rank in range(ranks)]
    assert len({len(own) for own in batches}) == 1
    together = [batch for step in zip(*batches, strict=True) for batch in step]
    assert [i for row in scored(together) for i in row] == [*val[1:], 255]
    assert sum(batch["target_bytes"].sum() for batch in together) == length - 1
    assert all(len(batch["tokens"]) <= 8 // ranks for batch in together)


def test_validation_is_a_capped_fixed_sample_from_all_over_the_set(load, save, text):
    val = save("v.txt", "".join(letter * 800 for letter in "abcde"))
    one = scored(load(text, val=val, eval_tokens=45).val_dataloader()[0])
    assert [bytes(row) for row in one] == [bytes([letter]) * 8 for letter in b"abcde"]
    assert (
        scored(load(text, val=val, eval_tokens=45, seed=9, batch_size=2).val_dataloader()[0]) == one
    )


def test_the_last_tenth_can_be_scored_whole(load, save, prose):
    text = prose(3000)
    data = load(save("a.txt", text), val_share=0.1, test_share=0, seq_len=64)
    assert (data.val_names, data.test_names, data.test_dataloader()) == (["val"], [], [])
    rows = scored(data.val_dataloader()[0])
    assert (
        bytes(i for row in rows for i in row) == text[int(0.9 * len(text)) :].encode()[1:] + b"\xff"
    )


def test_positions_restart_at_each_row_and_document(load, save):
    shard = torch.tensor([1, 2, 255, 3, 255, 255, 4, 5, 6, 7, 8, 9, 1, 2, 3, 255, 4])
    path = save("a.bin", shard.short().numpy().tobytes())
    batch = next(iter(load(path, mask_documents=True, batch_size=2, **ALL).train_dataloader()))
    positions = batch["positions"][batch["tokens"][:, 0].argsort()]
    assert positions.tolist() == [[0, 1, 2, 0, 1, 0, 0, 1], [0, 1, 2, 3, 4, 5, 6, 7]]


def test_a_recipe_builds_it_and_the_summary_is_json(text, save, tmp_path):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TextData, "data")
    val = save("v.txt", "held out")
    recipe = (
        f"data: {{path: [{text}], val: {{wiki: {val}}}, test_share: 0, cache_dir: {tmp_path}/x}}"
    )
    summary = parser.instantiate(parser.parse_string(recipe)).data.summary()
    assert json.loads(json.dumps(summary))["splits"]["val/wiki"] == {"tokens": 9, "documents": 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("path", None),
        ("path", ""),
        ("path", []),
        ("val", []),
        ("seq_len", 0),
        ("batch_size", -1),
        ("micro_batch_size", 0),
        ("eval_tokens", 0),
        ("eval_within", "none"),
        ("num_workers", -1),
        ("val_share", 10),
        ("val_share", float("nan")),
        ("test_share", 0.99),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ZooError, match=rf"data\.{name} "):
        TextData(**{"path": "unread", name: value})


def test_a_batch_that_devices_cannot_share_is_refused(load, text):
    with pytest.raises(ZooError, match=r"data\.batch_size is 8, which 3 devices"):
        on_rank(load(text), ranks=3).train_dataloader()


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ("\ufeff", "is empty"), ("1234567", r"too short.*data\.seq_len 8")],
)
def test_an_empty_or_short_corpus_is_refused(content, message, load, save):
    data = load(save("a.txt", content))
    for fact in ("fingerprint", "train_tokens", "tokenizer", "val_names"):
        with pytest.raises(ZooError, match=rf"data\.path: .*a\.txt.*{message}"):
            getattr(data, fact)


def test_an_empty_held_out_set_is_refused(load, save, text):
    with pytest.raises(ZooError, match=r"data\.test: .*t\.txt is empty"):
        load(text, test=save("t.txt", "")).summary()
    shard = save("a.bin", b"a\0" * 9000)
    with pytest.raises(ZooError, match=r"leaves the val set empty. Raise data\.val_share"):
        load(shard, val_share=1e-9, test_share=0).summary()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_workers_are_forked_and_so_import_nothing_again():
    class Local(dict):  # which a fresh interpreter could not find
        pass

    assert list(Loader((0, "train"), Local(a=1, b=2), lambda: "ba", 2, 1, None)) == [2, 1]
