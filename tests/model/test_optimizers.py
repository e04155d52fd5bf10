import pytest
import torch

from tests.helpers import random_model
from zoo.model.muon import orthogonalise
from zoo.model.optimizers import Optimization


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
