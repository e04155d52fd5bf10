"""Sweeps that choose their next runs. Scores are made up in place of training."""

import json
import math
import shutil
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from rich.progress import Progress

from tests.studies.simulated import TEMPLATE
from tests.studies.test_sweep import pending, write
from zoo.storage.records import METRICS
from zoo.studies import running
from zoo.studies.judging import results
from zoo.studies.judging.comparison import compare
from zoo.studies.judging.results import ERROR
from zoo.studies.reporting import serving
from zoo.studies.sweeping import local, planning, slurm, study
from zoo.studies.sweeping.schedule import Schedule
from zoo.studies.sweeping.search import Search
from zoo.studies.sweeping.watching import Watcher

DECIDING = "arms: [mha, mqa, gqa, gta]\nsmallest_difference: 0.03\nmax_runs: 60"
SEARCHING = "arms: [mha, mqa]\nlearning_rates: [1e-3, 2e-3, 4e-3]"
GAPS = {"mha": 0, "mqa": 0.2, "gqa": 0, "gta": -0.017}
PLANS = {}


def end(worker, loss):
    """As its worker would leave it."""
    cost = asdict(worker.plan.cost) | {"calls": None, "delta_calls": None}
    record = TEMPLATE | worker.plan.facts | {"cost": cost}
    record["data"] = TEMPLATE["data"] | record["data"]
    routing = record["recipe"]["model"]["routing"]
    record["architecture"] = TEMPLATE["architecture"] | {"routing": routing}
    scores = dict.fromkeys(("val/loss", "test/loss"), loss)
    steps = worker.plan.recipe["trainer"]["max_steps"]
    worker.run.write_record(record | {"results": scores, "step": steps, "status": "finished"})
    (worker.run.logs / ERROR).unlink(missing_ok=True)
    if math.isnan(loss):
        (worker.run.logs / ERROR).write_text("The loss was not finite at step 3.")


class Machine:
    """Ends a round's runs in reverse, and is interrupted after every `patience` of them."""

    def __init__(self):
        self.ran, self.patience, self.loss = [], None, lambda plan: 2 + GAPS[plan.arm]

    def score(self, plan):
        random = np.random.default_rng(zlib.crc32(plan.recipe["name"].encode()))
        return self.loss(plan) + random.normal(0, 0.008)

    def run_here(self, workers, *_):
        for worker in reversed(workers):
            self.ran.append(worker.plan.recipe["name"].partition("/")[2])
            try:
                end(worker, self.score(worker.plan))
            except MemoryError:
                (worker.run.logs / ERROR).write_text("Out of memory.")
            if self.patience and len(self.ran) % self.patience == 0:
                raise KeyboardInterrupt
            yield worker

    def submit(self, workers, *_):
        return list(self.run_here(workers))


@pytest.fixture
def machine(lab, monkeypatch):
    machine = Machine()
    monkeypatch.setattr(local, "run_here", machine.run_here)
    monkeypatch.setattr(slurm, "submit", machine.submit)
    monkeypatch.setattr(serving, "measure", lambda runs: None)
    return machine


def planned_once(loaded):
    """Planning takes longer than all the rest, and does not depend on the test's folder."""
    if (key := repr((loaded.groups, loaded.seeds, loaded.learning_rates))) not in PLANS:
        PLANS[key] = planning.plan_runs(loaded)
    return PLANS[key]


def scheduled(**keys):
    return Schedule(study.load("s.yaml", **keys), planned_once)


def swept(schedule, **options):
    standings, unfinished = running.carry_out(schedule, running.Options(**options))
    return standings.arms.set_index("arm"), " ".join(standings.notes), unfinished


def test_seeds_go_only_to_open_arms_until_all_are_decided(machine):
    write(DECIDING)
    arms, notes, unfinished = swept(scheduled())
    verdicts = {"mha": "baseline", "mqa": "worse", "gqa": "equivalent", "gta": "better"}
    assert (arms["verdict"].to_dict(), unfinished) == (verdicts, 0)
    assert arms["seeds"]["mqa"] == 3 < arms["seeds"]["gta"] <= arms["seeds"]["mha"]
    assert arms["seeds"].sum() == len(machine.ran) < 60
    assert "budget" not in notes


def test_a_budget_is_kept_and_can_be_raised(machine):
    write(DECIDING)
    arms, notes, _ = swept(scheduled(max_runs=14))
    assert len(machine.ran) == 14
    assert "The budget of 14 runs" in notes
    assert (arms["more_seeds"] > 0).tolist() == (arms["verdict"] == "unresolved").tolist()
    assert "more seed" in notes
    assert "unresolved" not in set(swept(scheduled())[0]["verdict"])
    assert len(set(machine.ran)) == len(machine.ran)


def test_the_budget_is_not_spent_on_an_arm_that_it_cannot_decide(machine):
    write("arms: [mha, gqa]\nmax_runs: 60")
    machine.score = lambda plan: 2 + (0.01 * (plan.seed % 3 - 1) if plan.arm == "gqa" else 0)
    arms, notes, unfinished = swept(scheduled())
    assert (arms["verdict"]["gqa"], len(machine.ran), unfinished) == ("unresolved", 18, 0)
    assert "stopped at 18 of its 60 runs" in notes
    assert "no room" not in notes


@pytest.mark.parametrize("how", ["interrupted", "queued"])
def test_a_sweep_in_several_sittings_decides_the_same(machine, how):
    write(DECIDING)
    whole, *_ = swept(scheduled())
    shutil.rmtree("logs")
    unbroken, machine.ran, schedule = machine.ran, [], scheduled()
    machine.patience, unfinished, sittings = 5 if how == "interrupted" else None, 1, 0
    while unfinished:
        sittings += 1
        with suppress(KeyboardInterrupt):
            arms, _, unfinished = swept(schedule, slurm={} if how == "queued" else None)
    assert sittings > 2
    assert sorted(machine.ran) == sorted(unbroken)
    assert arms.equals(whole)


def test_no_design_gets_more_seeds_while_the_runs_cannot_rank(machine):
    write(f"{DECIDING.replace('mqa, gqa, ', '')}\ncontrol: 4")
    machine.loss = lambda plan: 2 + GAPS.get(plan.arm, 0)
    arms, *_ = swept(scheduled(smallest_difference=0.02))
    assert arms.loc["gta", ["verdict", "seeds"]].tolist() == ["cannot rank", 3]
    assert arms["seeds"]["block-local"] > 3


def test_an_arm_that_crashes_holds_up_no_other_and_is_tried_once(machine):
    def loss(plan):
        if plan.arm == "mqa":
            raise MemoryError
        return 2 + GAPS[plan.arm]

    write(DECIDING)
    machine.loss = loss
    arms, _, unfinished = swept(scheduled())
    assert (unfinished, len(set(machine.ran))) == (3, len(machine.ran))
    assert arms["seeds"]["mha"] > 3


def bowl(plan):
    """mha is best at 0.002. mqa would go on gaining, but diverges at 0.016."""
    if plan.arm == "mha":
        return 2 + 0.3 * math.log2(plan.rate / 0.002) ** 2
    return math.nan if plan.rate > 0.01 else 2 - 0.3 * math.log2(plan.rate / 0.002)


def test_a_search_passes_an_edge_and_drops_poor_rates(machine, capsys):
    write(SEARCHING)
    machine.loss = bowl

    def states():
        return running.listing(scheduled(), running.Options())["state"].value_counts().to_dict()

    assert states() == {"to do": 6, "if needed": 12}
    assert not Path("logs").exists()
    arms, notes, unfinished = swept(scheduled())
    assert (arms["optimizer.lr"].to_dict(), unfinished) == ({"mqa": 0.008, "mha": 0.002}, 0)
    assert arms["verdict"]["mqa"] == "better"
    assert "edge" not in notes
    assert "s/mqa/lr=0.016/seed-0: DIVERGED" in capsys.readouterr().out
    assert states() == {"done": 11, "dropped": 10, "diverged": 1}
    swept(scheduled())
    assert len(machine.ran) == 12
    by_rate = compare(results.find(["logs"])).rankings[0].arms[0].by_rate
    assert [len(seeds) for seeds in by_rate.values()] == [1, 1, 1, 3, 1]
    assert math.isnan(by_rate[0.016][0])


def test_a_search_goes_only_so_far_and_slurm_gets_the_listed_rates_at_once(machine):
    write("arms: [mha]\nseeds: 2\nlearning_rates: [1e-3, 2e-3]")
    machine.loss = lambda plan: 20 + math.log(plan.rate)
    schedule = scheduled()
    assert swept(schedule, slurm={})[2] == 4
    arms, notes, _ = swept(schedule)
    assert arms["optimizer.lr"]["mha"] == 0.000125
    assert "at the edge" in notes


def far_apart(plan):
    """The baseline is the better design, but at a rate that the study does not list."""
    best, floor = (0.016, 1.9) if plan.arm == "mha" else (0.002, 2)
    return floor + 0.05 * math.log2(plan.rate / best) ** 2


def test_no_arm_is_judged_until_the_search_has_ended(machine):
    write("arms: [mha, mqa]\nlearning_rates: [1e-3, 2e-3, 4e-3]")
    machine.loss, schedule, seen, unfinished = far_apart, scheduled(), [], 1
    while unfinished:
        arms, _, unfinished = swept(schedule, slurm={})
        seen.append(arms["verdict"]["mqa"])
    assert seen == ["searching"] * (len(seen) - 1) + ["worse"]
    assert len(seen) > 2


def test_a_budget_that_ends_a_search_gives_no_verdict(machine):
    write(SEARCHING)
    machine.loss, schedule = far_apart, scheduled(max_runs=19)
    for _ in range(3):
        standings, _ = running.carry_out(schedule, running.Options(slurm={}))
    assert len(machine.ran) == 19
    assert set(standings.arms["verdict"]) == {"baseline", "searching"}
    assert not standings.arms["may_be_on_front"].any()
    assert "no room to end the search" in " ".join(standings.notes)
    assert str(standings).count("A search for learning rates has not ended") == 1


def test_slurms_whole_grid_counts_against_the_budget(machine):
    write(SEARCHING)
    machine.loss = lambda plan: 2 + 0.3 * math.log2(plan.rate / 0.002) ** 2
    while swept(scheduled(max_runs=20), slurm={})[2]:
        pass
    assert len(machine.ran) == 20


def test_further_seeds_are_run_at_the_chosen_rate_alone(machine):
    write(SEARCHING)
    machine.loss = lambda plan: 2 + 0.02 * math.log2(plan.rate / 0.002) ** 2
    arms, *_ = swept(scheduled(max_runs=30))
    further = {name.rpartition("/")[0] for name in machine.ran if int(name.rpartition("-")[2]) > 2}
    assert further == {f"{arm}/lr={lr}" for arm, lr in arms["optimizer.lr"].items()}


def test_dropping_rates_seldom_changes_the_one_that_is_chosen():
    random, rates, seeds = np.random.default_rng(0), [1, 2, 4, 8, 16], [0, 1, 2]
    search, same, runs = Search(rates, seeds), [], []
    for _ in range(100):
        scores = np.array([20, 3, 0, 0.5, 12])[:, None] + random.normal(size=(4, 5, 3))
        arms = {a: {lr: {0: scores[a, n, 0]} for n, lr in enumerate(rates)} for a in range(4)}
        while more := search.next_runs(arms):
            for arm, lr, seed in more:
                arms[arm][lr][seed] = scores[arm, rates.index(lr), seed]
        for arm, tried in arms.items():
            same.append(len(tried[rates[scores[arm].mean(axis=1).argmin()]]) == 3)
            runs.append(sum(map(len, tried.values())))
    assert np.mean(same) > 0.98
    assert np.mean(runs) < 11


def test_progress_gives_losses_and_the_time_left_at_the_measured_speed(lab):
    write("arms: [mha]")
    (first, second, _) = workers = pending("--trainer.max_steps=100")
    clock = [0]
    bar = Progress(get_time=lambda: clock[0], disable=True)
    watcher = Watcher(bar, workers, more_may_follow=False)
    (second.run.logs / METRICS).write_text(json.dumps({"step": 50, "train/loss": 2.5}) + "\n")
    watcher.look([first, second])
    assert bar.tasks[-1].description == "s/mha/seed-1, loss 2.500"
    end(first, 1.25)
    clock[0] = 600
    assert watcher.ended(first) == "[1/3] s/mha/seed-0: done, val/loss 1.2500. About 10.0 min left."


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-runs=5", "the study lists 6 runs"),
        ("--max-runs=0", "max_runs must be from 1"),
        ("--smallest-difference=nan", "smallest_difference must be a number above 0"),
    ],
)
def test_a_wrong_budget_or_difference_is_refused(lab, flag, message):
    write("arms: [mha, mqa]")
    assert message in lab.error("sweep", "s.yaml", flag)
    assert not Path("logs").exists()
