"""Windows, sinks, chosen blocks and the log-sum-exp, against formulas written out here."""

from itertools import product

import pytest
import torch

from tests.kernels.test_backends import every, positions_of
from zoo.errors import ZooError
from zoo.kernels import (
    Blocks,
    Call,
    Routing,
    attention,
    describe,
    grouped,
    mask,
    merge,
    slot_starts,
    top_blocks,
    with_sink,
)

POSITIONS = positions_of([3, 14, 1, 6])
LENGTH = POSITIONS.size(1)


def inputs(queries=LENGTH, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    shapes = (1, queries, 2, 8), (1, LENGTH, 1, 8), (1, LENGTH, 1, 6), (2,)
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


def by_hand(q, k, v, sink, reads):
    """One softmax at a time. `reads(head, query, key)` is asked only within a document."""
    outs, lses = [], []
    for row, head in product(range(q.size(1)), range(2)):
        t = LENGTH - q.size(1) + row
        keys = [s for s in range(t - POSITIONS[0, t], t + 1) if reads(head, t, s)]
        weights = (0.4 * k[0, keys, 0] @ q[0, row, head]).exp()
        total = weights.sum() + sink[head].exp()
        outs.append(weights @ v[0, keys, 0] / total)
        lses.append(total.log())
    return torch.stack(outs).view(1, -1, 2, 6), torch.stack(lses).view(1, -1, 2)


def with_gradients(results, leaves):
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, leaves)]


@every
@pytest.mark.parametrize("limit", ["window", "chosen"])
def test_a_sink_with_a_window_or_any_choice_of_blocks(kernel, device, limit):
    q, k, v, sink = leaves = inputs(queries=19, device=device)
    # Negative, repeated, own, future and huge numbers, shared by both heads.
    numbers = torch.randint(-2, 6, (1, 19, 1, 4), device=device)
    numbers[..., 3] += 2**32

    def reads(head, t, s):
        own, block = (int(POSITIONS[0, i]) // 3 for i in (t, s))
        chosen = block == own or block in numbers[0, t - 5, 0].tolist()
        return t - s < 4 if limit == "window" else chosen

    options = {"window": 4} if limit == "window" else {"chosen": Blocks(numbers, 3)}
    options["positions"] = POSITIONS.to(device)
    got = attention(q, k, v, scale=0.4, sink=sink, return_lse=True, kernel=kernel, **options)
    want = by_hand(*leaves, reads)
    torch.testing.assert_close(with_gradients(got, leaves), with_gradients(want, leaves))
    visible = mask(q, k, **options)
    assert visible.shape == (1, 1 if limit == "window" else 2, 19, LENGTH)
    for t, s in product(range(5, LENGTH), range(LENGTH)):
        assert visible[0, -1, t - 5, s] == (0 <= t - s <= POSITIONS[0, t] and reads(0, t, s))


@every
def test_the_log_sum_exp_alone_has_a_gradient(kernel, device):
    q, k, v, _ = inputs(device=device)
    lse = attention(q, k, v, scale=0.4, return_lse=True, kernel=kernel)[1]
    scores = 0.4 * torch.einsum("bthd,bsd->bhts", q, k[:, :, 0])
    want = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).logsumexp(-1).mT
    torch.testing.assert_close(with_gradients([lse], [q, k]), with_gradients([want], [q, k]))


@pytest.mark.parametrize("kernel", ["reference", "torch"])
def test_dtypes_of_the_results(kernel):
    q, k, v, sink = inputs(dtype=torch.float64)
    options = {
        "scale": 1.0,
        "window": 5,
        "sink": sink.float(),
        "return_lse": True,
        "kernel": kernel,
    }
    assert [t.dtype for t in attention(q, k, v, **options)] == [torch.float64] * 2
    with torch.autocast("cpu"):
        results = attention(q.float(), k.float(), v.float(), **options)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32]


def test_positions_from_before_the_row_and_a_choice_of_no_blocks():
    q, k, v, _ = inputs()
    late, none = torch.arange(LENGTH)[None] + 7, Blocks(torch.zeros(1, LENGTH, 1, 0).long(), 4)
    torch.testing.assert_close(
        attention(q, k, v, scale=1.0, positions=late, chosen=none),
        attention(q, k, v, scale=1.0, routing=Routing(4, 1)),
    )


def test_first_tokens_drop_what_may_not_be_read():
    blocks = Blocks(torch.tensor([[[[1, -5, 1, 2, 0], [7, 0, 0, -1, 1]]]], dtype=torch.int8), 100)
    tokens = blocks.first_tokens(torch.tensor([[3]]), torch.tensor([[250]]), heads=4)
    assert tokens.dtype == torch.int32
    assert tokens[0, 0].tolist() == [[103, -1, -1, -1, 3]] * 2 + [[-1, 3, -1, -1, 103]] * 2


@every
@pytest.mark.parametrize("queries", [1, 9])
def test_top_blocks_ranks_only_each_querys_candidates(kernel, device, queries):
    torch.manual_seed(0)
    q = torch.randn(2, queries, 4, 5, device=device)
    summaries = torch.randn(2, 2, 5, 12, device=device).permute(0, 3, 1, 2)
    starts = torch.tensor([[7], [0]], device=device).expand(-1, queries)
    positions = torch.arange(22 - queries, 22, device=device) - starts
    summaries[0, :2] = summaries[:, 7:] = torch.nan
    options = {"size": 3, "picks": 5, "starts": starts, "positions": positions, "kernel": kernel}
    blocks = top_blocks(q.requires_grad_(), summaries, **options)
    assert (blocks.size, blocks.checked is blocks.numbers) == (3, True)
    for row, t, head in product(range(2), range(queries), range(4)):
        slots = summaries[row, starts[row, t] // 3 :, head // 2][: positions[row, t] // 3]
        order = (slots @ q[row, t, head]).argsort(descending=True).tolist()
        assert blocks.numbers[row, t, head].tolist() == (order + [-1] * 5)[:5]


def test_top_blocks_refuses_what_does_not_fit():
    q, places = torch.zeros(1, 3, 4, 8), torch.zeros(1, 3, dtype=torch.long)
    good = {"summaries": q, "size": 2, "picks": 1, "starts": places, "positions": places}
    bad = {"summaries": q[:, :, :3], "size": 0, "picks": -1, "starts": places[0], "positions": q}
    for name, value in bad.items():
        with pytest.raises(ZooError, match=f"^{name} must be"):
            top_blocks(q, **good | {name: value})


def test_grouped_holds_each_whole_block_in_its_slot():
    token = torch.arange(LENGTH)[None]
    assert slot_starts(POSITIONS, 4).tolist() == [[3, 7, 11, -1, 18, -1]]
    firsts = grouped(token, 4, POSITIONS)[0, [0, 1, 2, 4]] - torch.arange(4)
    assert firsts.tolist() == [[n] * 4 for n in (3, 7, 11, 18)]
    assert grouped(token, 5).tolist() == token[:, :20].view(1, 4, 5).tolist()
    assert grouped(token, 5).data_ptr() == token.data_ptr()
    assert grouped(torch.zeros(1, LENGTH, 2), 30, POSITIONS).shape == (1, 1, 30, 2)


def test_merging_gives_one_softmax_even_if_parts_are_empty():
    torch.manual_seed(0)
    scores, v = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((3, 9), (9, 4)))
    parts = [
        (s.softmax(-1) @ u, s.logsumexp(-1))
        for s, u in zip(scores.split(4, -1), v.split(4), strict=True)
    ]
    empty = torch.zeros_like(parts[0][0]), torch.full_like(parts[0][1], -torch.inf)
    empty = [t.requires_grad_() for t in empty]
    whole = scores.softmax(-1) @ v, scores.logsumexp(-1)
    torch.testing.assert_close(
        *(with_gradients(results, [scores, v]) for results in (merge(empty, *parts), whole))
    )

    sink = torch.tensor([0.5, 1.0, -torch.inf], dtype=torch.float64, requires_grad=True)
    for (out, lse), want in (merge(empty, empty), empty[1]), (with_sink(*empty, sink), sink):
        assert not out.any()
        assert torch.equal(lse, want)
        upstream = torch.ones_like(out), torch.ones_like(lse)
        grads = torch.autograd.grad((out, lse), [*empty, sink], upstream, materialize_grads=True)
        assert all(grad.isfinite().all() for grad in grads)
    with pytest.raises(ZooError, match="out and lse must be"):
        merge((whole[0], whole[1][None]))


def test_calls_are_described_from_meta_tensors():
    q, k, v, sink = inputs(device="meta")
    chosen = Blocks(torch.zeros(1, LENGTH, 1, 2, dtype=torch.long, device="meta"), 4)
    plain = Call(q.device, q.dtype, 2, 1, 8, 0, 6)
    assert describe(q, k, v, window=3, sink=sink) == plain._replace(window=3, lse=True)
    assert describe(q, k, v, chosen=chosen, score_mod=max) == plain._replace(
        routing=Routing(4, 3), score_mod=True
    )


def test_a_window_and_a_sink_compile_once_for_all_lengths():
    def run(q, k, v, sink):
        return attention(q, k, v, scale=0.4, window=4, sink=sink, return_lse=True)

    q, k, v, sink = inputs()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in 13, 17:
            some = (t[:, :length].clone() for t in (q, k, v))
            args = *some, sink
            got, want = (
                torch.autograd.grad(sum(t.sum() for t in f(*args)), args) for f in (compiled, run)
            )
            torch.testing.assert_close(got, want)
