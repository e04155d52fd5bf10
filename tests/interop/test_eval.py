import json
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.interop.llamas import BOS, EOS, write_llama

TEXT = "it is a truth universally acknowledged that a single man in possession of a good fortune."


def report(lab, *args):
    return json.loads(lab.zoo("eval", *args, "--json", "--device=cpu"))


@torch.no_grad()
def test_every_token_is_scored_as_transformers_scores_it(lab):
    theirs = write_llama(Path("llama"))
    Path("pride.txt").write_text(TEXT)
    got = report(
        lab, "llama", "--data.path", "pride.txt", "--data.batch_size=3", "--data.seq_len=20"
    )
    ids = torch.tensor([BOS, *zoo.load("llama").tokenizer.encode(TEXT), EOS])
    rows = [
        F.cross_entropy(theirs(x[None]).logits[0], y, reduction="none")
        for x, y in zip(ids[:-1].split(20), ids[1:].split(20), strict=True)
    ]
    losses = torch.cat(rows)
    by_position = [losses[position::20].mean().item() for position in range(20)]
    assert got["tokens"] == len(TEXT) + 1
    assert got["perplexity"] == pytest.approx(losses.mean().exp().item(), rel=1e-5)
    assert got["bits_per_byte"] == pytest.approx(losses.sum().item() / math.log(2) / len(TEXT))
    assert got["loss_by_position"] == pytest.approx(by_position, rel=1e-5)
    table = lab.zoo("eval", "llama", "--data.path=pride.txt", "--data.seq_len=20", "--device=cpu")
    late = torch.cat([row[16:] for row in rows]).mean()
    assert table.split()[-2:] == ["16-19", f"{late:.4f}"]


@torch.no_grad()
def test_ropes_settings_can_be_changed(lab, llama):
    yarn = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
    write_llama(Path("stretched"), rope_parameters=yarn | {"rope_theta": 500.0})
    Path("pride.txt").write_text(TEXT)
    data, scaling = "--data.path=pride.txt", "--model.rope_scaling"
    flags = f"{scaling}.yarn=true", f"{scaling}.factor=3", f"{scaling}.original_length=16"
    plain, stretched = report(lab, llama, data), report(lab, "stretched", data)
    assert plain["loss"] != stretched["loss"]
    changed = report(lab, llama, data, "--model.rope_base=5e2", *flags)
    assert changed == stretched | {"source": str(llama)}
    undone = report(lab, "stretched", data, "--model.rope_base=10000", f"{scaling}=null")
    assert undone["loss"] == plain["loss"]
    assert "factor" in lab.error("eval", llama, data, flags[0])
    assert "original_length" in lab.error("eval", llama, data, *flags[:2])
    assert "yarn is off" in lab.error("eval", llama, data, flags[1], f"{scaling}.beta_fast=8")
    assert "a number" in lab.error("generate", llama, "--prompt=a", "--model.rope_base=high")
    write_llama(Path("unrotated"), "smollm3", no_rope_layers=[0, 0])
    assert "no layer" in lab.error("eval", "unrotated", data, "--model.rope_base=500")


def test_a_run_is_scored_as_it_was_validated(lab):
    lines = Path("text.txt").read_text().splitlines()[100:200]
    Path("held.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    lab.fit("run", "--data.val=held.jsonl", "--data.mask_documents=true", "--optimizer.lr=3e-2")
    run = lab.checkpoint("run"), "--data.path=held.jsonl", "--data.eval_tokens=320"
    plain = report(lab, *run)
    assert plain["loss"] == pytest.approx(lab.curve("run", "val/loss")[-1][1], abs=1e-5)
    assert plain["loss"] != report(lab, *run, "--data.mask_documents=false")["loss"]
    routed = report(lab, *run, "--model.routing.top_k=1", "--model.routing.block_size=4")
    assert "top-1 of 4-blocks" in routed["model"]
    assert routed["loss_by_position"][0] == pytest.approx(plain["loss_by_position"][0], abs=1e-5)
    assert routed["loss"] != pytest.approx(plain["loss"], abs=1e-5)


def test_prepared_data_is_scored_whole_if_its_tokenizer_is_the_models(lab, llama):
    Path("pride.txt").write_text(TEXT * 99)
    flags = "prepare", "--data.path=pride.txt", "--data.seq_len=8"
    ours = lab.zoo(*flags, "--model.init_from", llama).split()[-1]
    splits = 3  # each is a document, whose end token is scored too
    assert report(lab, llama, "--data.path", ours)["tokens"] == 99 * len(TEXT) + splits
    other = lab.zoo(*flags).split()[-1]
    assert "not prepared with this model's" in lab.error("eval", llama, "--data.path", other)


def test_a_plugin_that_would_ignore_the_masks_is_refused(lab, install):
    source = """
        from zoo.attention.grouped import MHA

        class Running(MHA):
            def mix(self, q, state, ctx):
                return state["v"].cumsum(dim=1)
    """
    install("running", source, running="Running")
    lab.fit("run", "--model.attention=running", "--trainer.max_steps=1")
    run = "eval", lab.checkpoint("run"), "--data.path=text.txt", "--data.eval_tokens=64"
    assert "over 64 tokens" in lab.zoo(*run)
    assert "its own scoring" in lab.error(*run, "--data.mask_documents=true")
    assert "its own scoring" in lab.error(*run, "--model.routing.top_k=1")


def test_bad_requests(lab, llama, monkeypatch):
    Path("empty.txt").touch()
    text = "eval", llama, "--data.path=text.txt"
    assert "nothing to score" in lab.error("eval", llama)
    assert "no text to score" in lab.error("eval", llama, "--data.path=empty.txt")
    assert "data.seq_len must be above 0" in lab.error(*text, "--data.seq_len=0")
    assert "apply to --tasks" in lab.error(*text, "--limit=3")
    (llama / "tokenizer.json").unlink()
    assert "no tokenizer" in lab.error(*text)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "zoo.interop.harness", raising=False)
    assert "attention-zoo[eval]" in lab.error("eval", llama, "--tasks=piqa")


@pytest.mark.parametrize("in_vocabulary", [False, True])
def test_a_special_token_beyond_the_embedding_changes_nothing(lab, llama, in_vocabulary):
    flags = "--data.path=text.txt", "--data.seq_len=16", "--data.eval_tokens=64"
    before = lab.zoo("eval", llama, *flags, "--json")
    spec = json.loads((llama / "tokenizer.json").read_text())
    last = spec["added_tokens"][-1]
    spec["added_tokens"].append(last | {"id": last["id"] + 1, "content": "<pad>"})
    if in_vocabulary:
        spec["model"]["vocab"]["<pad>"] = last["id"] + 1
    (llama / "tokenizer.json").write_text(json.dumps(spec))
    assert lab.zoo("eval", llama, *flags, "--json") == before
