import math

import numpy as np
import pytest
from scipy import stats

from zoo.studies import statistics


def test_the_interval_is_scipys_paired_one_over_shared_seeds():
    arm, baseline = {0: 1.5, 1: 1.7, 2: 1.4, 9: 7.0}, {2: 1.45, 1: 1.8, 0: 1.52, 5: 0.0}
    gap = statistics.paired(arm, baseline, family=5)
    low, high = stats.ttest_rel([1.5, 1.7, 1.4], [1.52, 1.8, 1.45]).confidence_interval(0.99)
    assert (gap.mean - gap.margin, gap.mean + gap.margin, gap.pairs) == pytest.approx(
        (low, high, 3)
    )


@pytest.mark.parametrize("baseline", [{0: 9.0}, {1: 9.0, 2: 9.0}])
def test_fewer_than_two_pairs_resolve_nothing(baseline):
    gap = statistics.paired({0: 1.0}, baseline)
    assert (gap.mean, math.isnan(gap.margin), gap.resolved) == (-8, True, False)


def test_the_scaling_fit_recovers_known_laws_and_its_intervals_cover_them():
    compute = np.geomspace(0.4, 6, 5)
    exact = statistics.power_law(compute, 2.625 * compute**-0.063)
    assert exact == pytest.approx((2.625,) * 3 + (0.063,) * 3)
    noise = np.exp(np.random.default_rng(0).normal(0, 0.004, (2000, 5)))
    laws = [statistics.power_law(compute, loss) for loss in 2.625 * compute**-0.063 * noise]
    assert np.mean([law.b_low < 0.063 < law.b_high for law in laws]) == pytest.approx(
        0.95, abs=0.015
    )
    assert np.mean([law.a_low < 2.625 < law.a_high for law in laws]) == pytest.approx(
        0.95, abs=0.015
    )


def test_the_front_keeps_ties_and_drops_what_is_beaten():
    points = [(1, 5), (1, 5), (1, 6), (2, 5), (3, 4)]
    assert statistics.front(points) == [True, True, False, False, True]


@pytest.mark.parametrize("lengths", [[9] * 3, [1, 2, 3, 4], [100, 1, 1, 1, 1], range(1, 41)])
@pytest.mark.parametrize("noise", ["of the document", "of each token"])
def test_intervals_over_documents_cover_the_truth_however_unequal_they_are(lengths, noise):
    tokens, draws = np.array(lengths, float), np.random.default_rng(0)
    spread = tokens if noise == "of the document" else np.sqrt(tokens)
    trials = draws.normal(0, spread, (1500, len(tokens)))
    wrong = [abs(g.sum() / tokens.sum()) > statistics.over_documents(g, tokens) for g in trials]
    assert np.mean(wrong) < 0.06


def test_equal_documents_give_students_interval_and_one_gives_none():
    gaps = np.array([3.0, 5.0, 10.0, 4.0])
    low, high = stats.ttest_1samp(gaps / 8, 0).confidence_interval(0.975)
    assert statistics.over_documents(gaps, np.full(4, 8), 2) == pytest.approx((high - low) / 2)
    assert math.isnan(statistics.over_documents(gaps[:1], np.array([8])))
