"""`score_mod`: the reference against a formula, and each way that `torch` runs it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.kernels.test_options import with_gradients
from tests.kernels.test_torch import LargestTensor
from zoo.kernels import Call, Routing, attention, reference, score_mods
from zoo.kernels.call import Upstream
from zoo.kernels.score_mods import flex, tiled
from zoo.kernels.score_mods.recording import Replay, record, register
from zoo.kernels.score_mods.visibility import mask_mod_of
from zoo.kernels.trials import disagreement, routed, sample, sample_step, step_disagreement

CALL = Call(torch.device("cpu"), torch.float64, 4, 2, 8, 0, 6, documents=True, lse=True)
LIMITS = [(None, None), (40, None), (None, Routing(16, 2))]


def in_place(s, h, t, u, w):
    s += w[0, u, h]
    return s


# Of the score, the head, the query, the key, and a `[batch, time, heads]` tensor that learns.
FUNCTIONS = {
    "forgetting": lambda s, h, t, u, w: s + w[0, t, h] - w[0, u, h],
    "relative": lambda s, h, t, u, w: s + w[0, (t - u).clamp(0, 20), h],
    "relative twice": lambda s, h, t, u, w: (
        s * (u - t).abs().clamp(max=3) + (t - u) * w[0, t, h] / 9
    ),
    "capped": lambda s, h, t, u, w: (s * w[0, 0, h]).tanh(),
    "no score": lambda s, h, t, u, w: w[0, (t - u) % 5, 0],
    "in place": lambda s, h, t, u, w: in_place(s * 1, h, t, u, w),
    "NaN if masked": lambda s, h, t, u, w: s + w[0, 0, h] * (t - u + 1).to(s.dtype).log(),
    "hidden NaN": lambda s, h, t, u, w: (
        s + (w[0, 0, h] * (t - u).to(s.dtype).sqrt()).where(t >= u, 0)
    ),
    "out of range": lambda s, h, t, u, w: s + w[0, u, h] + (t % 3 - 1) * 2000,
    "hides tiles": lambda s, h, t, u, w: (s + w[0, u, h]).where(u >= 70, -torch.inf),
}


def results(attend, x, function):
    """With the gradients of q, k, v and a tensor that learns through one that is no leaf."""
    generator = torch.Generator().manual_seed(0)
    w = torch.randn(1, x.k.size(1), 4, dtype=x.q.dtype, generator=generator).requires_grad_()
    leaves, derived = [*(t.requires_grad_() for t in x[:3]), w], w * 2
    out, lse = attend(x._replace(score_mod=lambda s, b, h, t, u: function(s, h, t, u, derived)))
    finite = lse.where(lse > -torch.inf, 0)
    loss = out.sin().sum() + finite.sin().sum()
    return [out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "_SCORES_AT_ONCE", 2**13)


def test_the_reference_is_forgetting_attention():
    x = sample(CALL._replace(kv_heads=4), 2, 12, queries=9)
    q, k, v = (t.requires_grad_() for t in x[:3])
    gates = torch.rand(2, 12, 4, dtype=torch.float64, requires_grad=True)
    c = gates.log().cumsum(dim=1)
    got = attention(
        *(q, k, v),
        scale=0.3,
        score_mod=lambda s, b, h, t, u: s + c[b, t, h] - c[b, u, h],
        kernel="reference",
    )
    rows = []
    for t in range(3, 12):
        kept = torch.stack([gates[:, s + 1 : t + 1].prod(dim=1) for s in range(t + 1)], dim=1)
        weights = (0.3 * (q[:, t - 3, None] * k[:, : t + 1]).sum(dim=-1)).exp() * kept
        rows.append((weights[..., None] * v[:, : t + 1]).sum(1) / weights.sum(1)[..., None])
    want = torch.stack(rows, dim=1)
    torch.testing.assert_close(*(with_gradients([y], [q, k, v, gates]) for y in (got, want)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tiles_match_the_reference_for_any_function(name):
    x = sample(CALL, 2, 100, queries=97)
    got, want = (results(way.attend, x, FUNCTIONS[name]) for way in (score_mods, reference))
    torch.testing.assert_close(got, want)
    assert all(grad.isfinite().all() for grad in got[2:])


@pytest.mark.parametrize(("window", "routing"), LIMITS, ids=str)
def test_tiles_with_documents_windows_blocks_and_past_keys(window, routing):
    x = routed("reference", sample(CALL._replace(window=window), 2, 150, queries=131), routing)
    torch.testing.assert_close(
        *(results(each.attend, x, FUNCTIONS["forgetting"]) for each in (score_mods, reference))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_in_lower_precision(monkeypatch, dtype):
    monkeypatch.setattr(tiled, "WORTH_A_CALL", 0)
    assert disagreement("torch", sample(CALL._replace(dtype=dtype, score_mod=True), 2, 130)) is None


def test_the_backward_pass_uses_the_variables_of_the_call():
    def heads(kernel):
        x, outs = sample(CALL, 1, 9), []
        for slope in 1, 2:
            bias = lambda s, b, h, t, u: s * slope  # noqa: B023, E731
            outs.append(
                attention(x.q.requires_grad_(), x.k, x.v, scale=1.0, score_mod=bias, kernel=kernel)
            )
        return with_gradients(outs, [x.q])

    torch.testing.assert_close(heads("torch"), heads("reference"))


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_it_composes_with_autocast_checkpointing_and_compiling(wrapper):
    x = sample(CALL._replace(dtype=torch.float32, shared_dim=2), 1, 20)
    leaves = [t.requires_grad_() for t in (*x[:4], -torch.rand(1, 20, 4), torch.randn(4))]

    def layer(q, k, v, k_shared, gates, sink):
        c = gates.cumsum(dim=1)

        def forget(score, batch, head, query, key):
            assert score.dtype == torch.float32
            return score + c[batch, query, head] - c[batch, key, head]

        options = {"k_shared": k_shared, "positions": x.positions, "window": 9, "sink": sink}
        with torch.autocast("cpu", enabled=wrapper == "checkpoint"):
            return attention(q, k, v, scale=0.3, score_mod=forget, return_lse=True, **options)

    def checkpointed(*tensors):
        return checkpoint(layer, *tensors, use_reentrant=False)

    if wrapper == "checkpoint":
        got = checkpointed(*leaves)
    else:
        compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
        got = compiled(*leaves)
    torch.testing.assert_close(with_gradients(got, leaves), with_gradients(layer(*leaves), leaves))


def test_the_compiler_records_every_operation_and_one_graph_serves_all_lengths():
    def function(s, b, h, t, u):
        near = ~(t - u > 3) & (u >= 0) | (t == u) ^ (-t // 2 % 3 < 1)
        s = 1 - 2 * torch.nn.functional.softplus(s / slope) ** 2
        s += table[h, (t - u).clamp(0, 4)]
        return torch.where(near, s, 1 / (2 + s.abs())).masked_fill(u == t - 1, -torch.inf)

    def run(q, kernel):
        return attention(q, q, q, scale=0.3, score_mod=function, kernel=kernel)

    table = torch.randn(2, 5, requires_grad=True)
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for length, slope in (9, 0.5), (70, 0.5), (11, 2.0):  # noqa: B007 (`function` reads it)
            q = torch.randn(1, length, 2, 8, requires_grad=True)
            outs = compiled(q, "torch"), run(q, "reference")
            got, want = (with_gradients([out], [q, table]) for out in outs)
            torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_memory_is_linear(monkeypatch):
    monkeypatch.setattr(tiled, "_TALLEST", 32)
    x = sample(CALL._replace(dtype=torch.float32, heads=1, kv_heads=1, score_mod=True), 1, 1024)
    recorded, used = record(x.score_mod, *torch.zeros(5, 1, 1, 1, 1, dtype=torch.long))
    _, recording = register(*recorded)
    x = x._replace(score_mod=Replay(recording, used))
    with torch.no_grad(), LargestTensor() as largest:
        out, lse = tiled.forward(x)
        tiled.backward(x, Upstream(out, lse, out, lse), [t.requires_grad_() for t in used])
    assert 0 < largest.size <= 3 * 32 * 1024


@pytest.mark.parametrize("option", [{"factored": True}, {"routing": Routing(4, 3)}], ids=str)
def test_decoding_with_factors_or_blocks_and_a_head_without_keys(option):
    x = sample_step(CALL._replace(score_mod=True, **option), 2, 30)
    hiding = x._replace(
        score_mod=lambda s, b, h, u: x.score_mod(s, b, h, u).where(h > 0, -torch.inf)
    )
    assert step_disagreement("torch", hiding) is None


@pytest.mark.parametrize(("window", "routing"), [(None, None), (400, None), LIMITS[2]], ids=str)
def test_flex_attention_gets_the_right_mask_and_tiles(window, routing):
    x = sample(CALL._replace(heads=2, window=window), 2, 700, queries=600)
    x = routed("torch", x, routing)
    visible, reads = reference.mask(x).transpose(1, 2), mask_mod_of(x)
    every_pair = visible.expand(-1, 2, -1, -1)
    assert torch.equal(reads(*reference.indices(every_pair)).expand_as(every_pair), every_pair)

    tiles = flex._block_mask(x, reads)
    for row in range(2):
        for n, queries in enumerate(visible[row].split(128, dim=1)):
            full = tiles.full_kv_indices[row, 0, n, : tiles.full_kv_num_blocks[row, 0, n]].tolist()
            partial = tiles.kv_indices[row, 0, n, : tiles.kv_num_blocks[row, 0, n]].tolist()
            for m, tile in enumerate(queries.split(128, dim=2)):
                assert m not in full or (tile.all() and m not in partial)
                assert (m in full + partial) == tile.any() or (routing and not tile.any())
    assert routing or tiles.full_kv_num_blocks.any()


def test_flex_attention_forward_and_backward_without_its_kernels(monkeypatch):
    """It is traced as for a GPU, and then runs on its unfused implementation."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(
        flex, "_compiled", lambda: torch.compile(flex._attend, fullgraph=True, backend=inspect)
    )
    indexed = []

    def inspect(graph, _):
        tensors = (node for node in graph.score_mod_0.graph.nodes if node.op == "placeholder")
        indexed.extend(
            len(node.users)
            for node in list(tensors)[5:]
            if node.meta["example_value"].requires_grad
        )
        return graph

    def forget(s, h, t, u, w):
        return FUNCTIONS["forgetting"](s * temperature.exp(), h, t, u, w)

    temperature = torch.tensor(0.1, requires_grad=True)
    x = sample(CALL._replace(dtype=torch.float32, window=9), 2, 30, queries=21)
    got, want = (results(way.attend, x, forget) for way in (flex, reference))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert indexed == [1, 1, 1]  # its kernels have no gradient for a tensor that is used twice
