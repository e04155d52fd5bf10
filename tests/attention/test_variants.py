import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import ROUTABLE, ROUTED, every_design, every_variant, random_model, random_tokens
from zoo import ZooError, testing
from zoo.attention import Context, Rope, Site, build
from zoo.model import Architecture, Transformer


@every_variant
@pytest.mark.parametrize(("d_model", "n_heads"), [(32, 4), (96, 8), (144, 8), (240, 12)])
def test_no_options_are_needed(name, d_model, n_heads):
    model = Transformer(Architecture(name, d_model=d_model, n_heads=n_heads, n_layers=1))
    assert model(random_tokens(1, 5)).shape == (1, 5, 256)


@every_design
def test_packed_documents_equal_separate_ones(name, routing):
    model, tokens = random_model(name, routing=routing), random_tokens(1, 17)
    lengths = [5, 11, 1]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    separate = torch.cat([model(document) for document in tokens.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model(tokens, positions), separate, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(model(tokens), separate, atol=1e-3)


@every_variant
def test_routing_changes_the_output_and_not_the_weights(name):
    if name not in ROUTABLE:
        with pytest.raises(ZooError, match="routing"):
            random_model(name, routing=ROUTED)
        return
    tokens = random_tokens(2, 16)
    routed = random_model(name, routing=ROUTED)
    everything = random_model(name, routing={"block_size": 4, "top_k": 4})
    full = random_model(name, routing=ROUTED | {"full_layers": [0, -1]})
    torch.testing.assert_close(routed.state_dict(), full.state_dict())
    torch.testing.assert_close(everything(tokens), full(tokens), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(routed(tokens), full(tokens), atol=1e-3)
    spec = random_model(name, "reference", routing=ROUTED)
    torch.testing.assert_close(routed(tokens), spec(tokens), atol=1e-5, rtol=1e-5)


@every_design
def test_one_token_documents_give_finite_gradients(name, routing):
    model, tokens = random_model(name, routing=routing), random_tokens(1, 12)
    model(tokens, torch.tensor([[0, 0, 0, 1, 2, 3, 4, 5, 0, 0, 1, 0]]), tokens)[0].backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("name", ["mla", "mlra2", "eg_mla"])
@pytest.mark.parametrize("check", ["decoding", "shards"])
def test_latents_with_direct_queries_and_narrow_values(name, check):
    testing.require(check, name, n_layers=1, attention_args={"q_rank": 0, "value_dim": 6})


def test_eg_mla_follows_its_equations():
    d, heads, h, c, r, q_rank, time = 40, 8, 8, 12, 6, 16, 9
    args = {"kv_rank": c, "rope_dim": r, "q_rank": q_rank, "gate_dim": 10, "layer_group": 2}
    first, second = (
        block.attention for block in random_model("eg_mla", attention_args=args).blocks
    )
    ids, (x1, x2) = random_tokens(time), torch.randn(2, time, d)

    def norm(x, gain):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gain

    def rope(x):
        turn = torch.arange(time)[:, None] * 10_000 ** (-torch.arange(0, r, 2) / r)
        turned = torch.complex(x[:, : r // 2], x[:, r // 2 :]) * torch.polar(torch.ones(()), turn)
        return torch.cat([turned.real, turned.imag], dim=-1)

    down = x1 @ first.kv_down.weight.T
    z, k_rope = norm(down[:, :c], first.kv_norm.weight) * math.sqrt(d / c), rope(down[:, c:])

    def by_hand(layer, x):
        q = norm(x @ layer.q_down.weight.T, layer.q_norm.weight) * math.sqrt(d / q_rank)
        q = (q @ layer.q_up.weight.T).view(time, heads, h + r)
        gated = (z @ layer.kv_up[0].T) * (layer.table.weight[ids] @ layer.gate.weight.T)
        kv = F.layer_norm(
            gated, gated.shape[1:], layer.gate_norm.weight, layer.gate_norm.bias, 1e-6
        )
        outputs = []
        for head, (k, v) in enumerate(kv.view(time, heads, 2, h).permute(1, 2, 0, 3)):
            scores = (q[:, head, :h] @ k.T + rope(q[:, head, h:]) @ k_rope.T) / math.sqrt(h + r)
            outputs.append((scores + torch.full((time, time), -math.inf).triu(1)).softmax(-1) @ v)
        return torch.cat(outputs, dim=-1) @ layer.output.weight.T

    positions = torch.arange(time)[None]
    out1, state = first(x1[None], Context(ids[None], positions))
    out2, _ = second(x2[None], Context(ids[None], positions, previous=state))
    torch.testing.assert_close(out1[0], by_hand(first, x1), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(out2[0], by_hand(second, x2), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 1), (8, 2), (12, 3), (14, 2), (64, 16)])
def test_the_default_number_of_key_heads(heads, key_heads):
    assert build("gqa", Site(16, heads, 2)).k.out_features == key_heads * 2


def test_far_rotary_angles_survive_half_precision():
    model = random_model("mha").bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        ctx = model.contexts(random_tokens(1, 1), torch.tensor([[32_000]]))[0]
        turned = ctx.rope(torch.tensor([1.0] * 4 + [0.0] * 4).bfloat16().view(1, 1, 1, 8))
    exact = (32_000 * Rope().base ** (-torch.arange(4, dtype=torch.float64) / 4)).sin()
    torch.testing.assert_close(turned.flatten()[4:].double(), exact, atol=1e-2, rtol=0)
