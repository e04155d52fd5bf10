"""What every back end must do, on every device that it runs on."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from zoo.errors import ZooError
from zoo.kernels import Call, Routing, attention, choose_blocks, reference
from zoo.kernels.backends import backend
from zoo.kernels.trials import disagreement, routed, sample, sample_step, step_disagreement

FAST = [
    pytest.param("torch", "cpu"),
    pytest.param("triton", "cpu", marks=pytest.mark.interpreter),
    *(
        pytest.param(name, "cuda", marks=pytest.mark.gpu)
        for name in ("torch", "triton", "xformers")
    ),
]
fast = pytest.mark.parametrize(("kernel", "device"), FAST)
every = pytest.mark.parametrize(("kernel", "device"), [("reference", "cpu"), *FAST])


OPTIONS = {
    "grouped": {"kv_heads": 1},
    "shared": {"shared_dim": 8},
    "documents": {"documents": True},
    "routing": {"routing": Routing(8, 2)},
    "window": {"window": 7},
    "lse": {"lse": True},
    "score_mod": {"score_mod": True},
}
_COMMON = {"kv_heads": 1, "shared_dim": 8, "documents": True, "lse": True}
OPTIONS |= {
    " and ".join(["all", *names]): _COMMON | {k: v for n in names for k, v in OPTIONS[n].items()}
    for names in (["routing"], ["window"], ["routing", "score_mod"], ["window", "score_mod"])
}


def dtypes(kernel, device):
    interpreted = (kernel, device) == ("triton", "cpu")  # where bf16 arithmetic is wrong
    return [torch.float32, torch.float16] + ([] if interpreted else [torch.bfloat16])


def positions_of(lengths, device="cpu"):
    return torch.cat([torch.arange(n, device=device) for n in lengths])[None]


def strided(x):
    """The same values in a wider tensor that has heads before time."""
    if x is None:
        return None
    return torch.cat([x, x], dim=-1).transpose(1, 2).contiguous().transpose(1, 2)[..., : x.size(3)]


@every
@pytest.mark.parametrize(
    "case", sorted((Path(__file__).parents[1] / "reference/moba").iterdir()), ids=lambda p: p.stem
)
def test_moba_matches_its_authors(kernel, device, case):
    want = load_file(case, device=device)
    q, k, v = (want[name][None].requires_grad_() for name in "qkv")
    lengths = want["cu_seqlens"].diff().tolist()
    out = attention(
        *(q, k, v),
        scale=q.size(3) ** -0.5,
        positions=positions_of(lengths, device) if len(lengths) > 1 else None,
        routing=Routing(int(want["block_size"]), int(want["top_k"])),
        kernel=kernel,
    )
    out.backward(want["grad_out"][None])
    for name, got in {"out": out, "grad_q": q.grad, "grad_k": k.grad, "grad_v": v.grad}.items():
        torch.testing.assert_close(got[0], want[name], atol=1e-4, rtol=0)


@fast
@pytest.mark.parametrize("length", [1, 63, 65])
@pytest.mark.parametrize("widths", [(192, 128), (96, 64), (24, 16), (256, 256), (576, 512)])
def test_awkward_widths_and_lengths_with_strides(kernel, device, widths, length):
    dtype = torch.float16 if length == 63 else torch.float32
    x = sample(Call(torch.device(device), dtype, 2, 1, widths[0], 0, widths[1]), 1, length)
    x = x._replace(q=strided(x.q), k=strided(x.k), v=strided(x.v))
    assert disagreement(kernel, x) is None


@fast
@pytest.mark.parametrize("widths", [(192, 128), (96, 64), (24, 16), (256, 256), (576, 512)])
def test_awkward_widths_route_and_decode(kernel, device, widths):
    call = Call(torch.device(device), torch.float32, 1, 1, widths[0], 0, widths[1])
    assert disagreement(kernel, sample(call, 1, 35), Routing(16, 2)) is None
    assert step_disagreement(kernel, sample_step(call, 1, 65)) is None


@fast
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("mode", ["train", "prefill", "decode"])
def test_each_option_matches_the_reference_in_each_mode(kernel, device, option, mode):
    call = Call(torch.device(device), torch.float32, 2, 2, 16, 0, 16)._replace(**OPTIONS[option])
    if mode == "decode":  # where a window is a span, and the log-sum-exp always comes
        call = call._replace(
            decoding=True, window=None, documents=call.documents or bool(call.window)
        )
    if reason := backend(kernel).decline(call):
        assert kernel != "torch"
        assert ("score_mod" if call.score_mod else "window") in reason
    elif mode == "decode":
        assert step_disagreement(kernel, sample_step(call, 1, 30)) is None
    else:
        x = sample(call, 1, 30, 30 if mode == "train" else 11)
        assert disagreement(kernel, x, call.routing) is None


@fast
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_match_the_reference(kernel, device, seed):
    pick = random.Random(seed)
    routing = pick.choice([None, *[Routing(pick.choice([4, 7, 16, 32]), pick.randint(1, 4))] * 2])
    kv_heads, batch, length = pick.randint(1, 2), pick.randint(1, 2), pick.randint(1, 90)
    call = Call(
        torch.device(device),
        pick.choice(dtypes(kernel, device)),
        heads=kv_heads * pick.choice([1, 1, 2]),
        kv_heads=kv_heads,
        k_dim=pick.choice([8, 16, 20, 48]),
        shared_dim=pick.choice([0, 0, 6, 16]),
        v_dim=pick.choice([8, 16, 36]),
    )
    x = sample(call, batch, length, pick.choice([length, length, pick.randint(1, length)]), seed)
    if pick.random() < 0.5:
        rows = [[pick.choice([1, 1, 5, 16, 40, 70]) for _ in range(length)] for _ in range(batch)]
        positions = torch.cat([positions_of(row, device)[:, :length] for row in rows])
        x = x._replace(positions=positions.int())
    if pick.random() < 0.5:
        x = x._replace(q=strided(x.q), v=strided(x.v), k_shared=strided(x.k_shared))
    assert disagreement(kernel, x, routing) is None


@fast
def test_a_large_top_k(kernel, device):
    x = sample(Call(torch.device(device), torch.float32, 1, 1, 16, 0, 16), 1, 70)
    assert disagreement(kernel, x, Routing(4, 12)) is None


@fast
def test_scores_far_apart_merge_without_overflow(kernel, device):
    x = sample(Call(torch.device(device), torch.float32, 1, 1, 16, 0, 16), 1, 64)
    got, want = (
        attention(x.q, x.k, x.v, scale=30.0, routing=Routing(16, 3), kernel=name)
        for name in (kernel, "reference")
    )
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


@every
@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-50])
@pytest.mark.parametrize(
    ("documents", "routing"), [(False, None), (True, None), (False, Routing(8, 2))]
)
def test_scales_of_zero_or_less(kernel, device, scale, documents, routing):
    call = Call(torch.device(device), torch.float32, 2, 1, 16, 0, 16, documents)
    x = sample(call, 1, 30)._replace(scale=scale)
    inputs = [t.requires_grad_() for t in x[:3]]
    got = attention(*inputs, scale=scale, positions=x.positions, routing=routing, kernel=kernel)
    want, _ = reference.attend(routed("reference", x, routing))
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in (got, want)),
        atol=1e-4,
        rtol=1e-4,
    )
    assert step_disagreement(kernel, sample_step(call, 2, 30)._replace(scale=scale)) is None


@every
def test_top_1_reads_only_the_own_block(kernel, device):
    q, k, v = torch.randn(3, 1, 16, 2, 8, device=device)
    before = attention(q, k, v, scale=1.0, routing=Routing(4, 1), kernel=kernel)
    k[:, :4] += 1
    v[:, :4] += 1
    after = attention(q, k, v, scale=1.0, routing=Routing(4, 1), kernel=kernel)
    assert torch.equal(before[:, 4:], after[:, 4:])
    assert not torch.allclose(before[:, :4], after[:, :4])


@every
@pytest.mark.parametrize("token", [9, 16, 23])
def test_the_future_reaches_neither_routing_nor_output(kernel, device, token):
    routing = Routing(4, 2)
    x = sample(Call(torch.device(device), torch.float32, 2, 1, 8, 0, 8), 1, 30)
    changed = x._replace(q=x.q.clone(), k=x.k.clone(), v=x.v.clone())
    for tensor in changed[:3]:
        tensor[:, token] = 20
    chosen, other = (choose_blocks(y.q, y.k, routing, kernel=kernel).numbers for y in (x, changed))
    assert torch.equal(chosen[:, :token], other[:, :token])
    out, new = (attention(*y[:3], scale=0.3, routing=routing, kernel=kernel) for y in (x, changed))
    torch.testing.assert_close(out[:, :token], new[:, :token], atol=1e-6, rtol=0)
    assert not torch.allclose(out[:, token], new[:, token])


@every
@pytest.mark.parametrize("top_k", [3, 11])
def test_the_earliest_of_tied_blocks_wins(kernel, device, top_k):
    x = sample(Call(torch.device(device), torch.float32, 1, 1, 8, 0, 8), 1, 64)
    chosen = choose_blocks(x.q, torch.ones_like(x.k), Routing(4, top_k), kernel=kernel)
    assert chosen.numbers[0, -1, 0].tolist() == list(range(top_k - 1))


@every
def test_routed_grouped_heads_equal_repeated_ones(kernel, device):
    q, k, v = sample(Call(torch.device(device), torch.float32, 8, 2, 8, 0, 8), 1, 24)[:3]
    options = {"scale": 0.4, "routing": Routing(8, 2), "kernel": kernel}
    repeated = (x.repeat_interleave(4, dim=2) for x in (k, v))
    torch.testing.assert_close(attention(q, k, v, **options), attention(q, *repeated, **options))
    with pytest.raises(ZooError, match="3 key heads do not divide 8 query heads"):
        attention(q, q[:, :, :3], q[:, :, :3], **options)


def test_the_reference_is_softmax_attention():
    x = sample(Call(torch.device("cpu"), torch.float64, 4, 2, 8, 0, 6), 2, 11)
    want = torch.nn.functional.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in x[:3]), is_causal=True, scale=x.scale, enable_gqa=True
    )
    torch.testing.assert_close(reference.attend(x)[0], want.transpose(1, 2))
    torch.testing.assert_close(
        reference.attend(x._replace(q=x.q[:, 7:]))[0], want.transpose(1, 2)[:, 7:]
    )
