import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.lightning.stock import Points, assert_same_weights, data, fitted, module, trainer
from tests.training.test_identity import identity_of
from zoo.storage.checkpoints import Checkpoint
from zoo.training import identity

KL = "train/auxiliary/teacher_kl"
pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_step_follows_the_divergence_from_the_teacher_as_it_ended(lab):
    """The teacher is wider, has more padding, and ended with its routing off."""
    for number in range(60):
        Path(f"note-{number}.md").write_text(f"Note {number} of {number**2}.")
    notes = {"path": "note-*.md", "val": "note-1.md", "test": "note-2.md", "mask_documents": True}
    hybrid = "--config=moba", "--config=hybrid", "--model.routing={block_size: 2, top_k: 1}"
    lab.fit("teacher", *hybrid, "--model.vocab_size=320")
    source, points, grads = lab.checkpoint("teacher"), Points(), {}

    class Watched(zoo.LanguageModel):
        def on_before_optimizer_step(self, optimizer):
            grads.update({name: p.grad.clone() for name, p in self.model.named_parameters()})

    shape = {"d_model": 16, "n_layers": 1, "n_heads": 4, "zero_init": False}
    student = Watched(**shape, teacher=source, teacher_weight=0.75)
    fitted(student, data(**notes, micro_batch_size=5), max_steps=1, logger=points)

    batch = next(iter(data(**notes).train_dataloader()))
    inputs, plain = (
        (batch["tokens"], batch["positions"]),
        zoo.model.Transformer(student.model.design),
    )
    assert (batch["positions"][:, 1:] == 0).any()
    log_q = plain(*inputs).log_softmax(-1).flatten(0, 1)
    p = zoo.load(source, routing=None)(*inputs)[..., :256].softmax(-1).flatten(0, 1).detach()
    divergence = F.kl_div(log_q, p, reduction="batchmean")
    loss = F.nll_loss(log_q, batch["targets"].flatten())
    (0.75 * divergence + 0.25 * loss).backward()
    assert points.curve(KL) == [(1, pytest.approx(divergence.item(), rel=1e-5))]
    assert points.curve("train/loss") == [(1, pytest.approx(loss.item(), rel=1e-5))]
    torch.testing.assert_close(grads, {name: w.grad for name, w in plain.named_parameters()})
    assert len(student.state_dict()) == len(plain.state_dict())


def test_a_distilled_run_resumes_exactly_and_opens_without_its_teacher(lab, monkeypatch):
    lab.fit("teacher", "--data.tokenizer=bpe:300", "--model.d_model=16")
    source = lab.checkpoint("teacher")
    some = "--model.trainable=['blocks.*']", "--trainer.precision=bf16-mixed"
    lab.fit("whole", f"--model.teacher={source}", "--checkpoint.every_steps=5", *some)
    assert zoo.load(lab.checkpoint("whole")).tokenizer.same_as(zoo.load(source).tokenizer)
    (_, first), *_, (_, last) = lab.curve("whole", KL)
    assert last < first
    halfway = lab.checkpoint("whole", stem="step-5").absolute()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("logs")
        lab.zoo("fit", "--ckpt_path", halfway, "--name=resumed")
    lab.assert_same_run("whole", "resumed")
    assert lab.curve("resumed", KL) == lab.curve("whole", KL)
    assert not lab.record("resumed")["changes"]

    text = zoo.TextData("text.txt", seq_len=16)
    assert fitted(module(teacher=source), text, max_steps=1).model.tokenizer.vocab_size == 300
    other = zoo.TextData("text.txt", "bpe:290", seq_len=16)
    with pytest.raises(zoo.ZooError, match="another tokenizer"):
        fitted(module(teacher=source), other, max_steps=1)
    taught = "fit", "--config=small.yaml", f"--model.teacher={source}"
    assert "another tokenizer" in lab.error(*taught, "--data.tokenizer=bytes")
    assert "was trained on about" in lab.error(*taught, "--data.val_share=0.3")

    shutil.rmtree(source.parent)
    assert "val/loss" in lab.zoo("validate", "--ckpt_path", lab.checkpoint("whole"))
    lab.zoo("export", lab.checkpoint("whole"), "exported")
    loaded = zoo.LanguageModel.load_from_checkpoint(lab.checkpoint("whole"))
    assert_same_weights(loaded, zoo.load("exported"))
    assert trainer().validate(loaded, text)
    assert "model.teacher: " in lab.error("fit", "--ckpt_path", halfway, "--name=orphan")


def test_a_teacher_counts_by_its_weights_and_its_design(lab):
    lab.fit("teacher", "--trainer.max_steps=2")
    lab.zoo("export", source := lab.checkpoint("teacher"), "exported")
    before = identity_of(f"--model.teacher={source}")
    assert identity_of("--model.teacher=exported") == before
    for change in (
        lambda stored: stored["state_dict"]["model.norm.weight"].add_(1),
        lambda stored: stored["zoo"]["architecture"].update(window=4),
    ):
        change(contents := torch.load(source))
        torch.save(contents, "other.ckpt")
        after = identity_of("--model.teacher=other.ckpt")
        assert set(identity.between(before, after)) == {"model.teacher"}


def test_a_teacher_counts_by_its_variants_code(lab, install):
    source = "from zoo.attention.grouped import MQA\nclass Wise(MQA):\n    width = {}\n"
    install("wisdom", source.format(1), wise="Wise")
    lab.fit("teacher", "--model.attention=wise", "--trainer.max_steps=1")
    before = identity_of(taught := f"--model.teacher={lab.checkpoint('teacher')}")
    (lab.folder / "site-packages/wisdom.py").write_text(source.format(20))
    assert set(identity.between(before, identity_of(taught))) == {"model.teacher"}


def test_what_cannot_teach_is_refused(lab):
    small = "fit", "--config=small.yaml"
    assert "without model.teacher" in lab.error(*small, "--model.teacher_weight=0.5")
    assert "from 0 to 1" in lab.error(*small, "--model.teacher_weight=2")
    lab.fit("teacher", "--trainer.max_steps=1", "--model.vocab_size=2048")
    contents = Checkpoint(lab.checkpoint("teacher")).contents
    contents["zoo"]["tokenizer"] = None
    torch.save(contents, "bare.ckpt")
    assert "2048 tokens and no tokenizer" in lab.error(*small, "--model.teacher=bare.ckpt")
