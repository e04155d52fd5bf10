import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import random_model, random_tokens
from zoo.attention import GDN, KDA, Context, Site
from zoo.errors import ZooError
from zoo.kernels import delta
from zoo.model import Architecture, Transformer
from zoo.model.measuring.cost import measure
from zoo.model.measuring.timing import decoding_step
from zoo.model.surveying.survey import survey

SITE = Site(d_model=12, n_heads=4, head_dim=6, norm_eps=1e-3)
GROUPED = {"key_heads": 2, "key_dim": 5, "value_dim": 7, "taps": 3}
both = pytest.mark.parametrize("name", ["gdn", "kda"])
layers = pytest.mark.parametrize(("cls", "options"), [(GDN, {}), (GDN, GROUPED), (KDA, {})])


def noisy(cls, options):
    torch.manual_seed(0)
    layer = cls(SITE, **options).double()
    for weight in layer.parameters():
        weight.data += torch.randn_like(weight) / 3
    return layer


def output(layer, x):
    tokens = torch.zeros(x.shape[:2], dtype=torch.long)
    return layer(x, Context(tokens, torch.arange(x.size(1))[None]))[0]


def equations(layer, x):
    """One row, token by token and head by head."""
    g, dk, dv, heads = layer.key_heads, layer.key_dim, layer.value_dim, SITE.n_heads
    inputs, memories, rows = layer.qkv(x), [x.new_zeros(dk, dv)] * heads, []
    for t, token in enumerate(x):
        mixed = sum(tap * inputs[t - n] for n, tap in enumerate(layer.conv.taps) if n <= t)
        q, k, v = F.silu(mixed).split([g * dk, g * dk, heads * dv])
        q, k = (z / (z.square().sum(1, True) + 1e-6).sqrt() for z in (q.view(g, dk), k.view(g, dk)))
        if isinstance(layer, KDA):
            logits = layer.decay_up(layer.decay_down(token))
            gate = layer.gate_up(layer.gate_down(token)).sigmoid()
        else:
            logits, gate = layer.decay(token), F.silu(layer.gate(token))
        steps, outs = F.softplus(logits + layer.dt_bias).view(heads, -1, 1), []
        for h, beta in enumerate(layer.beta(token).sigmoid()):
            query, key, value = q[h * g // heads] / dk**0.5, k[h * g // heads], v.view(-1, dv)[h]
            memory = (-layer.a_log[h].exp() * steps[h]).exp() * memories[h]
            memories[h] = memory + beta * key.outer(value - memory.T @ key)
            out = memories[h].T @ query
            outs.append(out / (out.square().mean() + SITE.norm_eps).sqrt() * layer.norm.weight)
        rows.append(layer.output(torch.cat(outs) * gate))
    return torch.stack(rows)


@layers
@torch.no_grad()
def test_the_layer_follows_its_equations(cls, options):
    layer, x = noisy(cls, options), torch.randn(1, 67, 12, dtype=torch.float64)
    expected = equations(layer, x[0])[None]
    torch.testing.assert_close(output(layer, x), expected, atol=1e-11, rtol=1e-11)
    in_float32 = output(layer.float(), x.float())  # which may take another convolution
    torch.testing.assert_close(in_float32, expected.float(), atol=1e-4, rtol=1e-4)


@layers
@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_sum_to_the_whole(cls, options, ranks):
    layer, x = noisy(cls, options), torch.randn(2, 5, 12, dtype=torch.float64)
    total = sum(output(layer.shard(rank, ranks), x) for rank in range(ranks))
    torch.testing.assert_close(total, output(layer, x))


def test_key_heads_must_divide_the_heads():
    with pytest.raises(ZooError, match=r"key_heads \(3\) must divide n_heads \(4\)"):
        GDN(SITE, key_heads=3)


@both
def test_decays_start_with_memories_of_many_lengths(name):
    model = Transformer(Architecture(name, d_model=64, n_heads=32, n_layers=1, ffn_dim=8))
    layer = model.blocks[0].attention
    rates, steps = layer.a_log.exp(), F.softplus(layer.dt_bias)
    assert 0 < rates.min() < 4 < 12 < rates.max() <= 16
    assert 0.001 <= steps.min() < 0.003 < 0.03 < steps.max() <= 0.1


@both
def test_costs_follow_the_formulas(name):
    shape = Architecture(name, d_model=24, n_heads=4, head_dim=6, n_layers=1, ffn_dim=8)
    matrices = sum(w.numel() for w in Transformer(shape).parameters() if w.dim() == 2)
    for length in (100, 100_000):
        cost = measure(shape, length)
        assert cost.sequence_cache_bytes == 4 * (4 * 6 * 6) + 2 * (3 * 3 * 24)
        assert cost.flops_per_token == 3 * (2 * matrices + 6 * (4 * 6 * 6))


@pytest.mark.parametrize(("name", "options"), [("gdn", GROUPED), ("kda", {})])
def test_the_survey_finds_the_call_that_the_kernels_get(name, options, monkeypatch):
    model, calls = random_model(name, n_layers=1, attention_args=options), []
    monkeypatch.setattr(delta.front, "_backend_for", lambda _, call: calls.append(call) or "torch")
    model(random_tokens(1, 3))
    assert len(calls) == 1
    assert survey(model)[0].delta_calls == calls


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((str(func), [x.shape for x in args if isinstance(x, torch.Tensor)]))
        return func(*args, **kwargs or {})


@both
def test_a_step_does_the_same_work_after_any_context_and_never_waits_on_the_host(name):
    model, work = random_model(name), []
    for context in (8, 1_000_000):
        step, cache = decoding_step(model, 2, context)
        with Recorder() as recorder:
            step()
        work.append((cache.nbytes, recorder.calls))
    assert work[0] == work[1]
    waiting = "aten.item", "aten._local_scalar_dense", "aten.nonzero", "aten.is_nonzero"
    assert not [call for call, _ in work[0][1] if call.startswith(waiting)]


@both
@pytest.mark.parametrize("kernel", ["triton", ["xformers", "triton"], "reference"])
def test_any_kernel_setting_is_served(name, kernel):
    tokens = random_tokens(2, 9)
    ours, plain = (random_model(name, each)(tokens) for each in (kernel, "torch"))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
