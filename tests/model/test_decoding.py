import pytest
import torch

import zoo
from tests.helpers import (
    DESIGNS,
    DSA,
    ROUTED,
    every_design,
    every_variant,
    random_model,
    random_tokens,
)
from zoo.model import Cache, memory
from zoo.model.checking.subject import in_pieces
from zoo.model.decoding import batching, generation, reading, stepping
from zoo.model.decoding.generation import Sampling
from zoo.model.measuring.cost import measure

CLOSE = {"atol": 2e-5, "rtol": 1e-5}


@every_design
@pytest.mark.parametrize(
    ("kernel", "device"),
    [
        ("torch", "cpu"),
        ("reference", "cpu"),
        *(
            pytest.param(kernel, "cuda", marks=pytest.mark.gpu)
            for kernel in ("torch", "triton", "xformers", "auto")
        ),
    ],
)
def test_cached_logits_equal_the_full_pass(name, routing, kernel, device):
    model = random_model(name, routing=routing, output_gate=True).to(device)
    tokens = random_tokens(2, 13).to(device)
    declines = kernel == "xformers" and (name in ("csa", "hca") or routing == DSA)
    want, model.kernel = model(tokens), [kernel, "torch"] if declines else kernel
    for sizes in [13, [5, 1, 7], 1]:
        torch.testing.assert_close(in_pieces(model, tokens, sizes), want, **CLOSE)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "design",  # one for each way of calling the kernels, since the interpreter is slow
    [
        "gqa",
        "gta",
        "tpa",
        "gla2",
        "eg_mla",
        "csa",
        "gqa-routed",
        "mla-routed",
        "tpa-routed",
        "mla-dsa",
    ],
)
def test_cached_logits_equal_the_full_pass_in_triton(design):
    name, routing = DESIGNS[design]
    model, tokens = random_model(name, routing=routing, n_layers=1, n_heads=2), random_tokens(1, 13)
    want, model.kernel = model(tokens), "triton"
    torch.testing.assert_close(in_pieces(model, tokens, [8, 1, 3, 1]), want, **CLOSE)


@pytest.mark.parametrize(
    "routing", [None, {"block_size": 8, "top_k": 4}, {"block_size": 5, "top_k": 1}]
)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("eg_mla", {"layer_group": 2, "kv_rank": 12}),
        ("mlra2", {"kv_rank": 20, "rope_dim": 6}),
        ("tpa", {"kv_rank": 3}),
    ],
)
def test_long_ragged_rows_in_several_tiles(monkeypatch, name, args, routing):
    monkeypatch.setitem(reading._TOKENS_AT_ONCE, "cpu", 1)
    model = random_model(name, attention_args=args, routing=routing, n_layers=3)
    tokens, sizes = random_tokens(2, 150), [120, *[1] * 9, 18, 1, 1, 1]
    got = in_pieces(model, tokens, sizes, padding=[0, 77])
    torch.testing.assert_close(got[:1], model(tokens[:1]), **CLOSE)
    torch.testing.assert_close(got[1:, 77:], model(tokens[1:, 77:]), **CLOSE)


@every_design
def test_unequal_prompts_continue_together_as_they_do_alone(name, routing):
    model, tokens = random_model(name, routing=routing), random_tokens(2, 15)
    together = in_pieces(model, tokens, [4, 5, *[1] * 6], padding=[6, 0])
    torch.testing.assert_close(together[:1, 6:], model(tokens[:1, 6:]), **CLOSE)
    torch.testing.assert_close(together[1:], model(tokens[1:]), **CLOSE)

    prompts = [tokens[0, :3].tolist(), tokens[1, :9].tolist()]
    for prompt, new in zip(
        prompts, model.generate(prompts, 6, temperature=0, prefill_chunk=4), strict=True
    ):
        assert (
            model(torch.tensor([prompt + new]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new
        )


def assert_prompts_that_are_filled_apart_continue_together(model, monkeypatch):
    """In three small caches, of which one is padded, and some are shorter than a window."""
    monkeypatch.setitem(batching._TOKENS_WORTH_A_PASS, "cpu", 3)
    tokens, lengths = random_tokens(4, 25), [9, 1, 20, 7]
    prompts = [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]
    assert batching.for_passes(lengths, model.device) == [[2], [0, 3], [1]]
    rows, ends = torch.arange(4)[:, None], torch.tensor(lengths)[:, None] + torch.arange(-1, 5)
    with torch.inference_mode():
        batch = generation._Batch(model, prompts, 6, Sampling(prefill_chunk=16))
        for store in batch.cache.layers:
            for name in store.facts.own if store.facts.ring is None else []:
                store.buffers[name].fill_(torch.nan)  # as unwritten memory may be
        got = [batch.prefill(), *map(batch.step, tokens[rows, ends[:, 1:]].T)]
        want = model(tokens)[rows, ends]
    torch.testing.assert_close(torch.stack(got, dim=1), want, **CLOSE)


@every_design
def test_prompts_that_are_filled_apart_continue_together(monkeypatch, name, routing):
    model = random_model(name, routing=routing)
    assert_prompts_that_are_filled_apart_continue_together(model, monkeypatch)


@pytest.mark.parametrize("window", [5, 12, 22, 40])
@pytest.mark.parametrize("name", ["eg_mla", "hca"])
def test_rings_that_are_filled_apart(monkeypatch, name, window):
    model = random_model(name, window=window, conv=3)
    assert_prompts_that_are_filled_apart_continue_together(model, monkeypatch)


@pytest.mark.parametrize("spare_bytes", [0, 2**30])  # in separate caches, and in one
def test_a_prefill_computes_little_padding(monkeypatch, spare_bytes):
    model, counted = random_model("mha", n_layers=1), []
    prompts = [[n] for n in range(10)]
    prompts.insert(4, random_tokens(300).tolist())
    with monkeypatch.context() as whole:
        whole.setitem(batching._TOKENS_WORTH_A_PASS, "cpu", 10**6)
        want = model.generate(prompts, 3, seed=0)
    monkeypatch.setattr(generation, "_BYTES_WORTH_A_STEP", spare_bytes)
    model.embedding.register_forward_hook(lambda _, given, __: counted.append(given[0].numel()))
    assert model.generate(prompts, 3, seed=0) == want
    assert counted == [300, 10, *([11] if spare_bytes else [1, 10]) * 2]


@every_variant
def test_the_cache_holds_what_the_formula_says(name):
    heads, h, g = 8, 8, 2
    formula = {
        "mha": 2 * heads * h,
        "moba": 2 * heads * h,
        "mqa": 2 * h,
        "gqa": 2 * g * h,
        "mfa": 4 * h,
    }
    formula |= {"tpa": 4 * (heads + h), "gta": g * h + h // 2, "eg_mla": h + h // 2}
    numbers = 2 * formula.get(name, 4 * h + h // 2)
    model = random_model(name).bfloat16()
    held = Cache(model, 3, 100)
    # Others grow by entries, or not at all. Here are their bytes for each of 4 * 8 more tokens.
    if (
        growth := {"gdn": 0, "kda": 0, "hca": 2 * h * 2 / 8, "csa": 2 * 2 * h * 2 / 4}.get(name)
    ) is not None:
        assert Cache(model, 3, 132).nbytes - held.nbytes == 3 * 32 * growth
        assert 3 * measure(model.architecture, 100).sequence_cache_bytes == held.nbytes
        return
    storages = {
        b.untyped_storage().data_ptr(): b.untyped_storage().nbytes()
        for layer in held.layers
        for b in layer.buffers.values()
    }
    ids = 3 * 100 * 4 * (name == "eg_mla")  # once for all layers
    means = 3 * 2 * (100 // 16 + 1) * heads * h * 4 * (name == "moba")
    assert sum(storages.values()) + ids == held.nbytes == 3 * 100 * numbers * 2 + ids + means
    cost = measure(model.architecture, 100)
    assert (cost.cache_per_token, 3 * cost.sequence_cache_bytes) == (numbers, held.nbytes)


def test_layer_groups_share_a_cache_and_routing_adds_one_mean_per_block():
    grouped, plain = (
        random_model("eg_mla", n_layers=4, attention_args={"layer_group": n}) for n in (4, 0)
    )
    ids = 10 * 4
    assert (Cache(grouped, 1, 10).nbytes - ids) * 4 == Cache(plain, 1, 10).nbytes - ids
    for name, width in ("gqa", 2 * 8), ("mla", 32 + 4):
        routed, full = (Cache(random_model(name, routing=r), 1, 40) for r in (ROUTED, None))
        assert routed.nbytes - full.nbytes == 2 * (10 + 1) * width * 4  # one slot is spare


def test_a_routed_step_reads_only_its_means_and_chosen_blocks():
    model, tokens = random_model("mqa", n_layers=1, n_heads=1, routing=ROUTED), random_tokens(1, 39)
    held = Cache(model, 1, 39)
    for piece in tokens[:, :38].split([37, 1], dim=1):
        model.extend(piece, held)
    want, intact = model(tokens)[:, -1:], 0
    for block in range(9):
        kept = {name: buffer.clone() for name, buffer in held.layers[0].buffers.items()}
        for buffer in held.layers[0].state.values():
            buffer[:, 4 * block : 4 * block + 4] = torch.nan
        intact += torch.allclose(model.extend(tokens[:, 38:], held), want, **CLOSE)
        held.length -= 1
        for name, buffer in held.layers[0].buffers.items():
            buffer.copy_(kept[name])
    assert intact == 8


def test_decoding_can_be_full_after_a_routed_prompt():
    tokens = random_tokens(1, 14).tolist()
    routed, full = (
        random_model("mha", routing=ROUTED | {"decode": how}) for how in ("routed", "full")
    )
    first, second = (model.generate(tokens, 12, temperature=0)[0] for model in (routed, full))
    assert first[0] == second[0]
    assert first != second


@every_design
def test_steps_of_fixed_shape_equal_ordinary_ones(monkeypatch, name, routing):
    """A trace, like a CUDA graph, freezes all that the host decided while it was recorded."""
    from torch.fx.experimental.proxy_tensor import make_fx

    model, prompts = (
        random_model(name, routing=routing, n_layers=1),
        [[1, 2, 3], [4, 5, 6, 7, 8, 9]],
    )
    want, traces = model.generate(prompts, 20, temperature=0), []

    def trace(step, example):
        step(example)
        traces.append(make_fx(step, _error_on_data_dependent_ops=False)(example))
        return traces[-1]

    monkeypatch.setitem(stepping._CAPTURE, "cpu", trace)
    monkeypatch.setattr(stepping, "_HEADROOM", 10 if routing is ROUTED and name == "gqa" else 99)
    monkeypatch.setattr(stepping, "_WORTH_CAPTURING", 2)
    assert model.generate(prompts, 20, temperature=0) == want
    assert len(traces) == (2 if stepping._HEADROOM == 10 else 1)


def test_a_graph_that_changes_the_logits_is_dropped(monkeypatch, caplog):
    caplog.set_level("INFO", "zoo")
    model = random_model("gqa")
    want = model.generate([[1, 2]], 20, temperature=0)
    monkeypatch.setitem(stepping._CAPTURE, "cpu", lambda step, _: lambda x: step(x + 1))
    assert model.generate([[1, 2]], 20, temperature=0) == want
    assert "without a CUDA graph" in caplog.text


@pytest.mark.gpu
@every_design
def test_a_cuda_graph_serves_every_variant(name, routing):
    model, tokens = random_model(name, "auto", routing=routing).cuda(), random_tokens(2, 40).cuda()
    step = stepping.Stepper(model, Cache(model, 2, 40))
    with torch.no_grad():
        got = torch.stack([step(column) for column in tokens.T], dim=1)
    assert step.replay is not None
    torch.testing.assert_close(got, model(tokens), atol=1e-4, rtol=1e-4)


def test_sampling():
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, -1)

    def shares(**options):
        drawn = Sampling(**options).draw(logits, torch.Generator().manual_seed(0))
        return (drawn.bincount(minlength=4) / len(drawn)).tolist()

    assert shares() == pytest.approx([0.15, 0.5, 0.05, 0.3], abs=0.01)
    assert shares(temperature=0.5) == pytest.approx([0.062, 0.685, 0.007, 0.247], abs=0.01)
    assert (
        shares(top_k=2)
        == shares(top_k=2, top_p=1.0)
        == pytest.approx([0, 0.625, 0, 0.375], abs=0.01)
    )
    assert shares(top_p=0.85) == pytest.approx([0.158, 0.526, 0, 0.316], abs=0.01)
    assert shares(temperature=0) == shares(temperature=1e-30) == shares(top_p=0.01) == [0, 1, 0, 0]


def test_seeds_and_stop_tokens():
    model, prompts = random_model("gqa"), [[1], [2, 3]]
    first, again, other = (model.generate(prompts, 12, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    stop = first[0][4]
    cut = [row[: row.index(stop)] if stop in row else row for row in first]
    assert model.generate(prompts, 12, seed=1, stop=[stop]) == cut
    assert model.generate(prompts, 0) == [[], []]
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[1, 50]], {}, "the id 50"),
        ([[-1]], {}, "the id -1"),
        ([1, 2], {}, "lists of token ids"),
        (["text"], {}, "lists of token ids"),
        ([[1]], {"max_new_tokens": 10**13}, "cache would not fit"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 90}, "top_p"),
    ],
)
def test_bad_requests(prompts, options, message):
    with pytest.raises(zoo.ZooError, match=message):
        random_model("gqa").stream(prompts, **options)


def test_a_cache_must_fit_the_memory_of_its_job(monkeypatch):
    model = random_model("mha")
    monkeypatch.setattr(memory, "_group_limits", lambda: [2**20])
    assert 2**19 < Cache(model, 1, 1000).nbytes < 2**20
    with pytest.raises(zoo.ZooError, match="cache would not fit"):
        Cache(model, 2, 1000)
