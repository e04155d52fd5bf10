import pytest
import torch

import zoo
from tests.helpers import DSA, MSA, ROOT, UNSPLIT, every_design, random_model
from zoo.attention import plugin_files
from zoo.attention.division import divisions
from zoo.model import muon, parallel
from zoo.model.muon import orthogonalise
from zoo.model.optimizers import Optimization, by_role, unsaid_divisions


@pytest.mark.parametrize(("decay", "at_a_quarter"), [("linear", 0.775), ("cosine", 0.868198)])
def test_the_schedule(decay, at_a_quarter):
    schedule = Optimization(lr=2.0, warmup=10, decay=decay)
    rates = [schedule.lr_at(step, 111) / 2 for step in (0, 9, 10, 35, 110)]
    assert rates == pytest.approx([0.1, 1, 1, at_a_quarter, 0.1])
    assert Optimization(lr=1.0, warmup=0.5).lr_at(24, 100) == 0.5


@pytest.mark.parametrize("shape", [(2, 96, 32), (2, 32, 96), (1, 4, 16, 8), (1, 2, 64)])
def test_every_shape_of_update_has_the_same_size_and_an_even_spectrum(shape):
    torch.manual_seed(0)
    update = orthogonalise(torch.randn(shape) * torch.linspace(0.1, 1, shape[-1]), torch.float32)
    assert update.square().mean().sqrt().item() == pytest.approx(0.2)
    spectrum = torch.linalg.svdvals(update)
    assert (spectrum.amax(-1) / spectrum.amin(-1)).max() < 1.8


def test_muon_points_where_pytorchs_does_and_leaves_the_rest_to_adamw():
    ours, theirs = random_model("gqa"), random_model("gqa")
    start = ours.blocks[0].ffn.up.weight.clone()
    optimizer = Optimization("muon", 0.01, (0.9, 0.95), momentum=0.95, warmup=0, final_lr=1).build(
        ours
    )
    peers = [
        torch.optim.Muon([theirs.blocks[0].ffn.up.weight], 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.embedding.weight], 0.01, (0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for each in (optimizer, *peers):
            each.step()
    moves = ((model.blocks[0].ffn.up.weight - start).flatten() for model in (ours, theirs))
    assert torch.cosine_similarity(*moves, dim=0) > 0.999
    torch.testing.assert_close(ours.embedding.weight, theirs.embedding.weight)


def updates(model, **settings):
    """By name, a random gradient and what one step of Muon makes of it."""
    optimizer = Optimization("muon", 1.0, weight_decay=0, warmup=0, **settings).build(model)
    torch.manual_seed(0)
    for p in model.parameters():
        p.detach().zero_()
        p.grad = torch.randn_like(p)
    grads = {name: p.grad.clone() for name, p in by_role(model)["matrix"]}
    optimizer.step()
    return {name: (grads[name], -p.detach()) for name, p in by_role(model)["matrix"]}


def assert_in_pieces(model, heights, **settings):
    """Each matrix moves as if it were pieces of these heights, and any that is not named as one."""
    heights = {f"blocks.0.{name}": each for name, each in heights.items()}
    for name, (grad, update) in updates(model, **settings).items():
        pieces = grad.split(heights.pop(name.removesuffix(".weight"), grad.size(-2)), dim=-2)
        wanted = torch.cat([orthogonalise(piece[None], torch.float32)[0] for piece in pieces], -2)
        assert (update - wanted).abs().max() < 1e-4, name
    assert not heights


def attention(**heights):
    return {f"attention.{name.replace('__', '.')}": each for name, each in heights.items()}


LATENT = {"attention_args": {"kv_rank": 24, "value_dim": 6}}  # keys are 8 wide, and 4 rotary


@pytest.mark.parametrize(
    ("name", "settings", "heights"),
    [
        ("mha", {}, attention(q=8, k=8, v=8)),
        ("gqa", {"routing": MSA, "output_gate": True}, attention(q=8, k=8, v=8) | {"router.q": 8}),
        ("mqa", {"routing": DSA}, attention(q=8) | {"router.q": 8}),
        ("mfa", {}, attention(q_up=16)),
        ("gta", {}, attention(q=8, kv=8)),
        ("tpa", {}, attention(q__b=8, k__b=8, v__b=8)),
        ("mla", LATENT, attention(q_up=12, kv_down=[24, 4], kv_up=[8, 6] * 8)),
        ("gla2", LATENT, attention(q_up=12, kv_down=[12, 12, 4], kv_up=[8, 6] * 4)),
        ("mlra4", LATENT, attention(q_up=12, kv_down=[6, 6, 6, 6, 4], kv_up=[8, 6] * 8)),
        ("eg_mla", LATENT, attention(q_up=12, kv_down=[24, 4], kv_up=[8, 6] * 8, gate=[8, 6] * 8)),
        (
            "gdn",
            {"attention_args": {"key_heads": 2, "value_dim": 6}},
            attention(qkv=[8] * 4 + [6] * 8),
        ),
        ("kda", {}, attention(qkv=8)),
        ("csa", {}, attention(q_up=8, index_q=8, compressor__values=8, index_compressor__values=8)),
    ],
)
def test_muon_takes_each_head_on_its_own(name, settings, heights):
    assert_in_pieces(random_model(name, n_layers=1, **settings), heights)


def test_muon_can_take_each_matrix_as_one():
    assert_in_pieces(random_model("mla", n_layers=1), {}, by_head=False)


def test_alike_pieces_share_an_iteration_as_far_as_memory_allows(monkeypatch):
    model, shapes = random_model("gqa", n_layers=3), []

    def counted(matrices, dtype):
        shapes.append(tuple(matrices.shape))
        return orthogonalise(matrices, dtype)

    monkeypatch.setattr(muon, "orthogonalise", counted)
    together = updates(model)
    assert sorted(shapes) == [(3, 40, 64), (9, 24, 40), (36, 8, 40)]
    shapes.clear()
    monkeypatch.setattr(muon, "_NUMBERS_AT_ONCE", 3000)
    torch.testing.assert_close(updates(model), together)
    assert max(torch.Size(shape).numel() for shape in shapes) <= 3000


@every_design
def test_a_built_in_design_divides_every_matrix_even_when_sliced_or_made_empty(name, routing):
    model = random_model(name, n_layers=1, routing=routing)
    assert unsaid_divisions(model) == []
    with torch.device("meta"):
        layer = model.layers[0].build_attention()
    wanted = list(divisions(model.blocks[0].attention).values())
    assert list(divisions(layer.to_empty(device="cpu")).values()) == wanted
    if name not in UNSPLIT:
        parallel.shard(model, 1, 2)
        assert unsaid_divisions(model) == []


@pytest.mark.parametrize(
    "file", sorted((ROOT / "examples/one_file").glob("*.py")), ids=lambda f: f.stem
)
def test_the_examples_divide_every_matrix(file):
    plugin_files.load(file)
    routed = {"routing": {"router": file.stem}} if file.stem.endswith("router") else {}
    assert unsaid_divisions(random_model("gqa" if routed else file.stem, **routed)) == []


class Silent(zoo.attention.MQA):
    def __init__(self, site):
        super().__init__(site)
        self.q = zoo.attention.linear(site.d_model, site.n_heads * site.head_dim)


def test_a_plugin_that_says_nothing_is_told_so(lab, caplog):
    zoo.register("silent", Silent)
    note = "silent does not say which heads are in q. "
    assert note in lab.zoo("check", "silent", "--length=75", "--model.n_layers=1")
    for flags, told in [
        ("", False),
        ("-c muon --optimizer.by_head=false", False),
        ("-c muon", True),
    ]:
        lab.fit("run", "--model.attention=silent", "--trainer.max_steps=1", *flags.split())
        assert (note in caplog.text + lab.capsys.readouterr().err) == told


def test_the_two_forms_are_two_runs(lab):
    for flags in (["--optimizer.by_head=false"], []):
        lab.fit("run", "-c", "muon", "--trainer.max_steps=3", "--ckpt_path=last", *flags)
    whole, apart = (lab.record("run", version)["results"]["val/loss"] for version in (0, 1))
    assert whole != apart


@pytest.mark.parametrize(
    ("say", "message"),
    [
        (lambda layer: zoo.by_head(layer, 4, 1), r"heads of \[4, 1\] do not fill .* 12 rows"),
        (lambda layer: zoo.by_head(layer), "widths of 1 or more"),
        (lambda layer: zoo.by_head(layer, [4, 2]), "widths of 1 or more"),
        (lambda layer: zoo.by_head(layer.weight, 4), "not a Parameter"),
        (lambda layer: zoo.undivided(layer, weight="bias"), "no matrix of its own called 'bias'"),
    ],
)
def test_a_division_that_cannot_be_is_refused(say, message):
    with pytest.raises(zoo.ZooError, match=message):
        say(torch.nn.Linear(8, 12))


def test_a_convolutions_taps_start_uniform_and_train_by_adamw_without_decay():
    model = zoo.Transformer(zoo.Architecture("gdn", d_model=64, n_layers=1, conv=4, vocab_size=9))
    taps = [p for name, p in model.named_parameters() if ".taps." in name]
    start = torch.cat(taps).detach()
    assert len(taps) == 12
    assert 0.49 < start.abs().max() <= 0.5
    assert start.std().item() == pytest.approx(12**-0.5, rel=0.05)
    for tap in taps:
        tap.grad = torch.rand_like(tap) + 1
    Optimization("muon", 0.01, weight_decay=10, warmup=0).build(model).step()
    torch.testing.assert_close(torch.cat(taps), start - 0.01)
