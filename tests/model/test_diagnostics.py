import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import random_model, random_tokens
from zoo.model.measuring.diagnostics import diagnose


def test_uniform_attention_has_known_statistics():
    model = random_model("gta", routing={"block_size": 4, "top_k": 2, "full_layers": [1]})
    for block in model.blocks:
        block.attention.q.weight.data.zero_()
    routed, full = diagnose(model, random_tokens(2, 16), None).values()
    seen = range(2, 17)
    kept = [min(n, (n - 1) % 4 + 5) for n in seen]  # the own block, and on a tie the first one

    def mean(values):
        return pytest.approx(sum(values) / 15, abs=1e-6)

    assert full.scalars == {
        "max_logit": 0,
        "entropy": mean(map(math.log, seen)),
        "first_token_mass": mean(1 / n for n in seen),
    }
    assert routed.scalars["entropy"] == mean(map(math.log, kept))
    assert routed.scalars["captured_mass"] == mean(k / n for k, n in zip(kept, seen, strict=True))
    assert routed.blocks[[0, -1]].tolist() == [[1, 0, 0, 0], [1, 0, 0, 1]]


def test_the_largest_logit_is_the_layers_own_within_documents():
    model, tokens = random_model("mla", n_layers=1), random_tokens(1, 12)
    together = diagnose(model, tokens.repeat(1, 2), torch.arange(12).repeat(1, 2))["layer_0"]
    alone = diagnose(model, tokens, None)["layer_0"]
    assert together.scalars["max_logit"] == pytest.approx(alone.scalars["max_logit"], abs=1e-5)
    assert alone.scalars["max_logit"] > 1


def test_they_reach_tensorboard(lab):
    lab.fit("run", "--config=moba")
    events = EventAccumulator(str(lab.logs("run"))).Reload()
    assert [point.step for point in events.Scalars("attention_captured_mass/layer_1")] == [4, 8, 10]
    assert events.Tags()["images"] == ["chosen_blocks/layer_0", "chosen_blocks/layer_1"]
