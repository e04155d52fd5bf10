"""The figures are from the MLRA paper (arXiv 2603.02188) and the EG-MLA paper (2509.16686)."""

import pytest

from zoo.model import Architecture, RoutingPolicy
from zoo.model.measuring.cost import measure

H, h = 24, 128
PAPER = {
    "mha": (8192, 2_872_593_408, 2 * H * h),
    "mqa": (10152, 2_872_003_584, 2 * h),
    "gqa": (9728, 2_872_593_408, 2 * 6 * h),
    "mla": (9448, 2_872_052_736, 4.5 * h),
    "mfa": (8024, 2_873_232_384, 4 * h),
    "tpa": (10760, 2_873_183_232, 2 * 2 * (H + h)),
    "gla2": (10048, 2_872_630_272, 4.5 * h),
    "gla4": (10136, 2_873_220_096, 4.5 * h),
    "gta": (9960, 2_872_003_584, 6.5 * h),
    "mlra2": (10048, 2_872_630_272, 4.5 * h),
    "mlra4": (9880, 2_873_220_096, 4.5 * h),
}
BASE = {"d_model": 768, "n_layers": 12, "n_heads": 12}


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_table(name):
    shape = Architecture(name, d_model=3072, n_layers=24, n_heads=H).resolved(vocab_size=50_257)
    cost = measure(shape)
    assert (shape.ffn_dim, cost.parameters, cost.cache_per_token / 24) == PAPER[name]


@pytest.mark.parametrize(
    ("name", "args", "numbers"),
    [
        ("eg_mla", {"kv_rank": 256, "rope_dim": 64}, 3840),
        ("eg_mla", {"kv_rank": 64, "rope_dim": 64}, 1536),
        ("eg_mla", {"kv_rank": 64, "rope_dim": 64, "layer_group": 4}, 1536 / 4),
        ("mha", {}, 18_432),
    ],
)
def test_eg_mlas_cache(name, args, numbers):
    assert measure(Architecture(name, args, **BASE)).cache_per_token == numbers


def test_tables_add_parameters_but_neither_flops_nor_a_narrower_ffn():
    small, large = (Architecture("eg_mla", vocab_size=v, **BASE).resolved() for v in (1000, 3000))
    assert small.ffn_dim == large.ffn_dim
    a, b = measure(small), measure(large)
    assert b.table_parameters - a.table_parameters == 12 * 2000 * 256
    assert b.parameters - a.parameters == 2000 * 768
    assert b.flops_per_token - a.flops_per_token == pytest.approx(6 * 2000 * 768)  # the head alone


def test_dense_flops_are_six_per_weight_and_the_causal_products():
    cost = measure(Architecture("mha", vocab_size=1024, **BASE), seq_len=1023)
    matrices = cost.parameters - 25 * 768
    assert cost.flops_per_token == pytest.approx(6 * matrices + 12 * 6 * 2 * 768 * 512)


def test_frozen_weights_take_no_backward_pass():
    shape = Architecture("mha", vocab_size=1024, **BASE)
    whole, head = measure(shape, 256).flops_per_token, 2 * 1024 * 768
    block = (whole - 3 * head) / 12 / 3
    last_norm, last_block = (
        measure(shape, 256, [pattern]).flops_per_token for pattern in ("norm.*", "blocks.11.*")
    )
    assert last_norm == pytest.approx(12 * block + 2 * head)
    assert last_block == pytest.approx(last_norm + 2 * block)


def test_routed_flops_follow_top_k():
    two, four, everything = (
        measure(Architecture("mha", routing=RoutingPolicy(128, k), **BASE), 2048)
        for k in (2, 4, 16)
    )
    assert two.flops_per_token < four.flops_per_token < two.dense_flops_per_token
    assert everything.flops_per_token == pytest.approx(two.dense_flops_per_token, rel=2e-3)
    tiny = measure(Architecture("mha", routing=RoutingPolicy(2, 2), **BASE), 8)
    assert tiny.attended_share == (1 + 2 + 3 * (3 + 4)) / 36
