"""How `dsa`, `msa` and `csa` choose and learn."""

import pytest
import torch

import zoo
from tests.helpers import DSA, MSA, ROUTABLE, random_model, random_tokens
from zoo import Architecture
from zoo.attention import Index, Read, indexing
from zoo.attention.dsa import weighted_relu
from zoo.attention.keys import Places
from zoo.model.checking.subject import in_pieces
from zoo.model.measuring import timing
from zoo.model.measuring.cost import measure

POSITIONS = torch.cat([torch.arange(n) for n in (9, 1, 30)])[None]
PLACES = Places(torch.arange(40) - POSITIONS, POSITIONS)


@pytest.fixture(params=["whole", "in tiles", "gathered"])
def _tiling(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setitem(indexing._SCORES_AT_ONCE, "cpu", 2000)
    monkeypatch.setattr(indexing, "_WORTH_GATHERING", 1 if request.param == "gathered" else 99)


def plain_loss(scores, target, read):
    """For `[T, groups, S]` scores and keys read, and `[T, heads, S]` logits, query by query."""
    total = 0
    for t, group in read.any(dim=2).nonzero().tolist():
        keys = read[t, group]
        p = target[t].chunk(scores.size(1))[group][:, keys].softmax(-1).mean(0).detach()
        total += (p * (p.log() - scores[t, group, keys].log_softmax(-1))).sum()
    return total / scores.size(0) / scores.size(1)


@pytest.mark.usefixtures("_tiling")
@pytest.mark.parametrize("pooled", [1, 3])
@pytest.mark.parametrize("warming_up", [False, True])
def test_tokens_are_chosen_and_learnt_as_the_equations_say(pooled, warming_up):
    torch.manual_seed(0)
    length = 40 // pooled
    shapes = (length, 1, 4), (40, 2, 4), (40, 2), (40, 4, 7), (length, 2, 5), (length, 1, 2)
    kappa, u, w, q, k, k_shared = (torch.randn(1, *s).double().requires_grad_() for s in shapes)
    index = Index(weighted_relu, kappa, (u, w), pooled)
    scores = (w[0, :, :, None] * (u[0] @ kappa[0, :, 0].T).relu()).sum(1, keepdim=True) / 8**0.5
    number = torch.arange(length) - PLACES.starts.T // pooled
    read = (number >= 0) & (number < (POSITIONS.T + 1) // pooled)
    best = scores[:, 0].where(read, -torch.inf).sort(descending=True, stable=True).indices[:, :5]
    top = torch.zeros_like(read).scatter(1, best, True) & read
    assert (scores[:, 0][top] == 0).sum() > 5  # so the rule for ties is at work

    chosen = indexing.top_keys(index, 5, PLACES)
    assert torch.equal(indexing.kept(chosen, PLACES, slice(None), length, pooled)[0, :, 0], top)
    keys = torch.cat([k[0].repeat_interleave(2, dim=1), k_shared[0].expand(-1, 4, -1)], dim=2)
    target = torch.einsum("thd,shd->ths", q[0], keys) * 0.3
    want = plain_loss(scores, target, (read if warming_up else top)[:, None])
    attention = Read(q, (k, k, k_shared), 0.3, chosen=None if warming_up else chosen)
    got = indexing.loss(index, attention, PLACES)
    torch.testing.assert_close(got, want)
    grads = [torch.autograd.grad(x, [kappa, u, w, q, k], allow_unused=True) for x in (got, want)]
    torch.testing.assert_close(*grads)


@pytest.mark.usefixtures("_tiling")
def test_blocks_are_chosen_and_learnt_as_the_equations_say():
    torch.manual_seed(0)
    kappa, u, q, k = (torch.randn(1, 40, heads, 4).double() for heads in (1, 2, 6, 2))
    index = Index(lambda kappa, u: u @ kappa[:, None, :, 0].mT, kappa, (u,))
    scores, read = index.scores(kappa, u)[0], torch.zeros(40, 2, 40, dtype=torch.bool)
    for t, (start, position) in enumerate(zip(*(x[0].tolist() for x in PLACES), strict=True)):
        own = start + position // 4 * 4
        read[t, :, own : t + 1] = True
        for group in range(2):
            firsts = sorted(range(start, own, 4), key=lambda s: -scores[t, group, s : s + 4].max())
            for first in firsts[:2]:
                read[t, group, first : first + 4] = True

    def bias(score, batch, head, query, key):
        return score - (query - key) / (head + 1)

    chosen = indexing.top_blocks(index, 4, 2, PLACES)
    target = torch.einsum("thd,shd->ths", q[0], k[0].repeat_interleave(3, dim=1))
    token = torch.arange(40)
    target = bias(target, 0, torch.arange(6)[:, None], token[:, None, None], token)
    got = indexing.loss(index, Read(q, (k, k, None), 1.0, score_mod=bias, chosen=chosen), PLACES)
    torch.testing.assert_close(got, plain_loss(scores, target, read))


@pytest.mark.parametrize("name", ROUTABLE)
@pytest.mark.parametrize("routing", [DSA, MSA], ids=["dsa", "msa"])
def test_they_serve_every_softmax_variant_and_only_they_learn_from_their_loss(name, routing):
    model, tokens = random_model(name, routing=routing, n_layers=1), random_tokens(1, 15)
    torch.testing.assert_close(in_pieces(model, tokens, [6, 1, 6, 1, 1]), model(tokens))
    loss, (names, weights) = (
        model(tokens, targets=tokens),
        zip(*model.named_parameters(), strict=True),
    )
    language = torch.nn.functional.cross_entropy(model(tokens)[0], tokens[0], reduction="sum")
    both, alone = (
        torch.autograd.grad(x, weights, allow_unused=True) for x in (loss.total, language)
    )
    for name, got, want in zip(names, both, alone, strict=True):
        assert (want is None) == (".router." in name)
        assert got.any() if want is None else torch.allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(("name", "routing"), [("mqa", DSA), ("mqa", MSA), ("csa", None)])
def test_neither_scores_nor_loss_take_quadratic_memory(name, routing, monkeypatch):
    monkeypatch.setitem(indexing._SCORES_AT_ONCE, "cpu", 2**18)
    model = random_model(name, routing=routing and routing | {"warmup": 0.5}, n_layers=1, n_heads=1)

    def memory(length):
        tokens = random_tokens(1, length)
        work = lambda: model(tokens, targets=tokens).total.backward()  # noqa: E731
        return timing.extra_memory(work, torch.device("cpu"))

    for model.progress in (0, 1) if routing else (1,):
        assert memory(2048) < 2.3 * memory(1024)


def test_a_warm_up_reads_everything_but_never_in_validation():
    model, tokens = random_model("gqa", routing=DSA | {"warmup": 0.25}), random_tokens(1, 20)
    sparse, model.routed = model(tokens), False
    full, model.routed, model.progress = model(tokens), True, 0.2
    assert not torch.allclose(full, sparse, atol=1e-3)
    torch.testing.assert_close(model.train()(tokens), full)
    torch.testing.assert_close(model.eval()(tokens), sparse)


def test_dsas_costs():
    def cost(**routing):
        args = {"router": "dsa", "top_k": 10, "router_args": {"heads": 3, "width": 16}}
        routing = args | routing if routing else None
        return measure(Architecture("mqa", n_layers=1, ffn_dim=8, routing=routing), 100)

    full, sparse, warming = cost(), cost(warmup=0.0), cost(warmup=1.0)
    every, read, pair, target = 50.5, (55 + 90 * 10) / 100, 2 * 3 * 16 + 2 * 3, 2 * 8 * 32
    indexer = 6 * 256 * (3 * 16 + 16 + 3) + pair * every + (3 * pair + target) * read
    added = sparse.flops_per_token - full.flops_per_token
    assert added == pytest.approx(indexer - 6 * 8 * 64 * (every - read), rel=1e-3)
    mixed = (sparse.flops_per_token * 3 + warming.flops_per_token) / 4
    assert sparse.flops_per_token < cost(warmup=0.25).flops_per_token == pytest.approx(mixed)
    assert sparse.cache_per_token == full.cache_per_token + 16
    assert warming.attended_share == sparse.attended_share == pytest.approx(read / every)


def test_an_indexer_trains_alone_on_a_frozen_model(lab):
    lab.fit("dense", "--trainer.max_steps=30", "--trainer.val_check_interval=30")
    source = lab.checkpoint("dense")
    with pytest.raises(zoo.ZooError, match="Train them first"):
        zoo.load(source, routing={"router": "dsa"})
    stage = f"--model.init_from={source}", "--config=dsa", "--config=indexer"
    lab.fit("indexer", *stage, "--model.routing.top_k=8", "--trainer.max_steps=24")
    before, after = (zoo.load(lab.checkpoint(run)).state_dict() for run in ("dense", "indexer"))
    assert all(torch.equal(after[name], weight) for name, weight in before.items())
    losses = [loss for _, loss in lab.curve("indexer", "train/auxiliary/indexer")]
    assert losses[-1] < losses[0] / 2
    assert lab.record("indexer")["label"] == "gqa, dsa router, top-8 tokens, full for 100%"
    lab.zoo("validate", "--ckpt_path", lab.checkpoint("indexer"), "--model.routing=null")
    again = f"--model.init_from={lab.checkpoint('indexer')}", "--trainer.max_steps=1"
    assert "gqa, dsa router, top-8 tokens:" in lab.fit("sparse", *again)
    assert "top-2 of 16-blocks, full for 1%" in lab.fit(
        "other", *again, "--config=msa", "--model.routing.top_k=2"
    )
    assert "no weight matches 'router'" in lab.error(
        "fit", "--config=small.yaml", "--model.trainable=[router]"
    )


def test_an_extended_run_has_the_longer_runs_warm_up(lab):
    flags = "--config=dsa", "--config=wsd", "--model.routing.warmup=0.4"
    lab.fit("long", *flags, "--trainer.max_steps=10")
    lab.fit("short", *flags, "--trainer.max_steps=5")
    lab.zoo("fit", "--ckpt_path", lab.checkpoint("short"), "--trainer.max_steps=10")
    direct, extended = zoo.load(lab.checkpoint("long")), zoo.load(lab.checkpoint("short", 1))
    torch.testing.assert_close(extended.state_dict(), direct.state_dict(), atol=0, rtol=0)


def test_a_choice_that_is_changed_is_checked_again():
    blocks = zoo.kernels.Blocks.sound(torch.zeros(1, 40, 1, 1, dtype=torch.int32), 4)
    twice = blocks._replace(numbers=blocks.numbers.repeat(1, 1, 1, 2))
    assert twice.first_tokens(*PLACES, 1)[0, [0, 39], 0].tolist() == [[-1, -1], [10, -1]]


def test_sizes_that_follow_the_length_are_saved(lab):
    lab.fit("run", "--model.layers=[csa, {routing: {router: dsa}}]", "--trainer.max_steps=1")
    first, second = zoo.load(lab.checkpoint("run")).layers
    assert (first.attention_args, second.blocks.top_k) == ({"window": 8, "top_k": 4}, 16)
    assert "val/loss" in lab.zoo(
        "validate", "--ckpt_path", lab.checkpoint("run"), "--data.seq_len=256"
    )
