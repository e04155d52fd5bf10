import math

import numpy as np
import pytest
from scipy import stats

from zoo.studies.judging import statistics


def test_the_shares_of_all_looks_sum_to_the_whole_risk():
    assert sum(map(statistics.share_of_risk, range(2, 10_000))) == pytest.approx(1, abs=2e-4)


@pytest.mark.parametrize("learnt", [0, 2, 5])
def test_the_interval_of_a_share_is_scipys_wilson(learnt):
    down, up = statistics.wilson(learnt / 5, 5, 0.01)
    expected = stats.binomtest(learnt, 5).proportion_ci(0.99, "wilson")
    assert (learnt / 5 - down, learnt / 5 + up) == pytest.approx(tuple(expected))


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
    plans = draws.normal(0, spread, (1500, len(tokens)))
    wrong = [abs(g.sum() / tokens.sum()) > statistics.over_documents(g, tokens) for g in plans]
    assert np.mean(wrong) < 0.06


def test_equal_documents_give_students_interval_and_one_gives_none():
    gaps = np.array([3.0, 5.0, 10.0, 4.0])
    low, high = stats.ttest_1samp(gaps / 8, 0).confidence_interval(0.975)
    assert statistics.over_documents(gaps, np.full(4, 8), 2) == pytest.approx((high - low) / 2)
    assert math.isnan(statistics.over_documents(gaps[:1], np.array([8])))
