"""The intervals, on made-up scores whose truth is known. `benchmarks.verdicts` draws more."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import ALIKE, ONE_NOISY, World, false_share, found_share
from zoo.studies.judging.differences import Contest, Sample, judges
from zoo.studies.judging.statistics import RISK, share_of_risk

LOOKS = range(2, 6)


def sample(scores, **fields):
    return Sample(dict(enumerate(map(float, scores))), **fields)


def judge_of(samples, **rules):
    (judge,) = judges([Contest(samples, **rules)])
    return judge


def first_rivals(samples, **rules):
    return judge_of(samples, **rules).difference(samples[1], samples[0])


def median_margin(noise, **last):
    """Of the first rival. The last arm takes the given fields."""
    random, margins = np.random.default_rng(0), []
    for _ in range(100):
        samples = [sample(100 + size * random.normal(size=3)) for size in noise]
        margins.append(first_rivals([*samples[:-1], replace(samples[-1], **last)]).margin)
    return np.median(margins)


@pytest.mark.parametrize(
    ("world", "limit"),
    [
        (ALIKE["10 rivals"], 0.05),
        (ALIKE["5 groups of a rival and a control"], 0.05),
        (ALIKE["8 of 10 rivals barely vary"], 0.05),
        (ALIKE["2 rivals, just too far to be equivalent"], 0.05),
        (ALIKE["Half of all runs learn, 1 rival"], 0.05),
        (ONE_NOISY["Noisy baseline, 10 rivals"], 0.08),
        (ONE_NOISY["Noisy baseline, 2 rivals"], 0.08),
        (ONE_NOISY["Noisy rival, one of 10"], 0.08),
    ],
)
def test_few_reports_have_a_false_verdict_though_seeds_are_added_until_one_does(world, limit):
    assert false_share(world, LOOKS, 300 if world.groups == 1 else 100) <= limit


def test_three_seeds_find_five_deviations_among_ten_rivals():
    assert found_share(World([1] * 11, gap=5), seeds=3, reports=600) >= 0.9


def test_arms_that_do_not_differ_are_shown_to_be_equivalent():
    assert found_share(World([1] * 11, smallest_difference=5), seeds=4, reports=100) > 0.9


def test_a_lone_rival_has_scipys_paired_interval_over_shared_seeds():
    arm, baseline = {0: 1.5, 1: 1.7, 2: 1.6, 9: 1.62}, {2: 1.65, 1: 1.8, 0: 1.52, 5: 1.7}
    gap = first_rivals([Sample(baseline), Sample(arm)])
    paired = stats.ttest_rel([1.5, 1.7, 1.6], [1.52, 1.8, 1.65])
    low, high = paired.confidence_interval(1 - RISK * share_of_risk(3))
    assert (gap.low, gap.high, gap.pairs) == pytest.approx((low, high, 3))


@pytest.mark.parametrize("baseline", [{0: 9.0}, {1: 9.0, 2: 9.0}])
def test_fewer_than_two_pairs_resolve_nothing(baseline):
    gap = first_rivals([Sample(baseline), Sample({0: 1.0})], smallest_difference=99)
    assert (gap.mean, math.isnan(gap.margin), gap.resolved) == (-8, True, False)


def test_any_pattern_of_seeds_and_ties_gives_an_interval_or_none():
    random = np.random.default_rng(0)
    for _ in range(200):
        seeds = (random.choice(6, random.integers(1, 5), replace=False).tolist() for _ in range(5))
        samples = [Sample({seed: random.integers(2) / 2 for seed in each}) for each in seeds]
        gap = first_rivals(samples, is_accuracy=True)
        assert (-1 <= gap.low <= gap.mean <= gap.high <= 1) == (gap.pairs > 1)


def test_one_wild_arm_widens_no_other_interval():
    assert median_margin([1] * 10 + [8]) < 1.5 * (calm := median_margin([1] * 11))
    assert median_margin([1] * 10 + [50]) < 1.1 * calm


def test_a_control_narrows_no_designs_interval():
    quiet = median_margin([1, 1, 0.3], is_control=True)
    assert quiet == pytest.approx(median_margin([1, 1, 1], is_control=True))


def test_conversions_share_their_noise_and_keep_the_margin_of_documents():
    def untrained(losses, kind):
        documents = {n: [[y * 100 + d * y, 100] for d in (-1, 0, 1)] for n, y in enumerate(losses)}
        return sample(losses, kind=kind, documents=documents)

    def gap(noise, rivals):
        scores = 4.1 + noise * np.random.default_rng(0).normal(size=(rivals, 3))
        samples = [untrained([4], "fixed"), *(untrained(each, "converted") for each in scores)]
        return first_rivals(samples, awaited=8 - rivals)

    assert gap(0.01, 8).margin < gap(0.01, 1).margin
    assert gap(0, 8).documents == 3
    assert gap(0, 8).margin == pytest.approx(stats.t.isf(RISK / 16, 2) * 0.001 / 3**0.5)


def test_an_accuracy_stays_possible_and_a_lucky_baseline_makes_nothing_equivalent():
    samples = [sample([0.995, 0.996, 0.994]), sample([0.998, 0.997, 1.0])]
    gap = first_rivals(samples, is_accuracy=True, smallest_difference=0.01)
    assert (gap.low > -0.01, gap.high, gap.equivalent) == (True, pytest.approx(0.005), False)


@pytest.mark.parametrize(("seeds", "resolved"), [(3, False), (8, True)])
def test_where_runs_learn_by_luck_all_against_none_takes_more_seeds(seeds, resolved):
    noise = np.random.default_rng(0).normal(0, 0.003, (8, seeds))
    levels = [0.98, *[0.2] * 6, np.resize([0.98, 0.2], seeds)]
    samples = [sample(level + own) for level, own in zip(levels, noise, strict=True)]
    assert first_rivals(samples, is_accuracy=True).resolved == resolved
    assert first_rivals(samples[:-1], is_accuracy=True).resolved


def test_the_forecast_is_near_the_seeds_that_it_then_takes():
    random, forecast, taken = np.random.default_rng(0), [], []
    for _ in range(30):
        scores = 100 + random.normal(size=(6, 40))
        scores[1] += 1.6
        samples = [sample(arm[:4]) for arm in scores]
        forecast.append(4 + judge_of(samples).more_seeds(samples[1], samples[0]))
        gaps = ((n, first_rivals([sample(arm[:n]) for arm in scores])) for n in range(4, 40))
        taken.append(next((n for n, gap in gaps if gap.resolved), 40))
    assert np.median(forecast) == pytest.approx(np.median(taken), rel=0.35)
