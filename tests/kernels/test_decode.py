"""What every back end's decoding step must do."""

import random

import pytest
import torch

from tests.kernels.test_backends import dtypes, fast
from zoo.kernels import Call, Routing, aten, reference, torch_decode
from zoo.kernels.trials import routed, sample, sample_step, step_disagreement


def test_the_reference_step_is_the_last_row_of_attention():
    call, routing = Call(torch.device("cpu"), torch.float64, 4, 2, 8, 4, 6), Routing(4, 3)
    x = sample(call, 2, 23)
    x = routed("reference", x, routing)
    span = torch.tensor([[20, 23]] * 2)
    step = reference.Step(x.q[:, -1], *x[1:4], x.scale, span, x.chosen[:, -1], 4)
    out, lse = reference.decode(step)
    torch.testing.assert_close(out, reference.attend(x)[0][:, -1])
    torch.testing.assert_close(lse, reference.scores(x)[:, -1].logsumexp(dim=-1))


@fast
@pytest.mark.parametrize("seed", range(30))
def test_random_steps_match_the_reference(kernel, device, seed):
    pick = random.Random(seed)
    form, kv_heads = ["plain", "tied", "factored"][seed % 3], pick.randint(1, 3)
    k_dim, plain = pick.choice([6, 16, 40]), form != "factored"
    call = Call(
        torch.device(device),
        pick.choice(dtypes(kernel, device)),
        heads=kv_heads * pick.choice([1, 2, 5]),
        kv_heads=kv_heads,
        k_dim=k_dim,
        shared_dim=pick.choice([0, 4, 16]) * plain,
        v_dim=pick.choice([k_dim, 2 * k_dim] + [8] * (form != "tied")),
        documents=pick.random() < 0.5,
        routing=Routing(pick.choice([4, 24]), pick.randint(1, 4)) if plain and seed % 2 else None,
        factored=not plain,
    )
    x = sample_step(call, pick.randint(1, 2), pick.choice([1, 7, 65, 300]), seed)
    x = x._replace(v=x.v.transpose(1, 2).contiguous().transpose(1, 2))  # as the cache lays it out
    assert (
        step_disagreement(kernel, x._replace(k=x.v[..., :k_dim]) if form == "tied" else x) is None
    )


@fast
def test_wide_latents_and_an_empty_span(kernel, device):
    x = sample_step(Call(torch.device(device), torch.float32, 3, 1, 512, 64, 512), 2, 40)
    span = torch.tensor([[9, 9], [3, 38]], dtype=torch.int32, device=device)
    assert step_disagreement(kernel, x._replace(k=x.v, span=span)) is None


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 1, 1), (3, 2, 2), (2, 6, 3)])
def test_a_cpu_sums_the_values_of_few_heads_in_place(monkeypatch, batch, heads, kv_heads):
    monkeypatch.setattr(aten, "ONEDNN_LEADS", True)
    monkeypatch.setattr(torch_decode, "_SHORT", 8)
    call = Call(torch.device("cpu"), torch.float32, heads, kv_heads, 6, 4, 40, documents=True)
    x = sample_step(call, batch, 37)
    cache = torch.full((batch, kv_heads, 50, 40), torch.nan).transpose(1, 2)
    x = x._replace(v=cache[:, 5:42].copy_(x.v))
    assert torch_decode._sparse_is_faster(x.q.unflatten(1, (kv_heads, -1)), x.v)
    assert step_disagreement("torch", x) is None
