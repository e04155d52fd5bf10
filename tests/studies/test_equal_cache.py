import pytest

import zoo
from tests.studies.test_plan import planned
from zoo.attention import MFA
from zoo.errors import ZooError


class Narrow(MFA):
    """Its first option leaves the cache alone, and its second must be a multiple of three."""

    def __init__(self, site, spare=1, columns=3):
        assert spare < 4
        assert columns % 3 == 0
        super().__init__(site, width=2 * columns // 3)


def test_arms_get_the_baselines_cache_and_parameters(lab):
    zoo.register("narrow", Narrow)
    marked = "{model.layers: [mqa, {attention: mfa, attention_args: {width: match}}]}"
    arms = f"{{mha: mha, gqa: gqa, mla: mla, narrow: narrow, pattern: {marked}}}"
    plans = planned(f"arms: {arms}\nmatch: cache\nstarved: 2", "--model.ffn_dim", "256")
    baseline = plans["mha"]
    assert plans.pop("starved-cache").cache_bytes == 16
    for plan in plans.values():
        assert plan.cache_bytes == baseline.cache_bytes == 256
        assert abs(plan.cost.parameters - baseline.cost.parameters) <= 4 * 3 * 32 * 2
    options = [plans[arm].recipe["model"]["attention_args"] for arm in ("gqa", "mla", "narrow")]
    assert options == [{"kv_heads": 4}, {"kv_rank": 60}, {"columns": 48}]


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("mha", "study/b: .* mha has no option that changes it"),
        ("tpa", "baseline's 64 bytes a token. The nearest is 96, with kv_rank 1"),
        ("[mla, {model.attention_args.kv_rank: 32}]", "the study sets its kv_rank"),
        ("kda", "a cache of fixed size"),
        ("[mla, {model.attention_args.kv_rnak: match}]", "Did you mean 'kv_rank'"),
    ],
)
def test_an_arm_that_cannot_be_matched_is_refused(lab, arm, message):
    with pytest.raises(ZooError, match=message):
        planned(f"arms: {{a: mqa, b: {arm}}}\nmatch: cache")
