"""The planner's sums: the order of the candidates, their comparison, and the length of a run."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from cifar10_estimator import StepReport, make_config, one_off
from cifar10_estimator.auto import budget, priors, trials, views
from cifar10_estimator.auto.budget import OtherLength, Timekeeper
from cifar10_estimator.auto.candidates import CANDIDATES, Backbone, Candidate, Way
from cifar10_estimator.auto.sample import Marks, Sample
from cifar10_estimator.config.schema import LossSettings
from cifar10_estimator.kernels import compiler, loading
from cifar10_estimator.tasks.single_label import SingleLabel
from tests.helpers import ROOT, from_arrays

stats = pytest.importorskip("scipy.stats")


def test_a_candidate_that_adds_little_to_an_earlier_one_comes_later():
    good, twin, other, unknown = (Candidate(Backbone(name, name)) for name in "abcd")
    errors = {"one": [0.1, 0.11, 0.5, 0.0], "two": [0.3, 0.3, 0.1]}
    table = {name: dict(zip(map(str, (good, twin, other, unknown)), own)) for name, own in errors.items()}
    ordered = priors.in_order([unknown, twin, other, good], table)
    assert [each.backbone.name for each in ordered] == ["a", "c", "b", "d"]
    assert [each.regret for each in ordered] == pytest.approx([0.1, 0.2, 0.105, np.inf])


def test_the_quickest_network_is_the_first_to_be_trained_whole():
    slow, quick = (Candidate(Backbone(name, name, cost=cost), way=Way.WHOLE) for name, cost in (("a", 2), ("b", 1)))
    probe = Candidate(Backbone("c", "c"))
    table = {"one": {str(slow): 0.1, str(probe): 0.2, str(quick): 0.3}}
    assert [each.backbone.name for each in priors.in_order([slow, quick, probe], table)] == ["b", "c", "a"]


def test_a_head_start_grows_with_the_gap_on_the_suite_up_to_one_standard_error():
    leader = Candidate(Backbone("a", "a"), regret=0.02)
    starts = [priors.head_start(leader._replace(regret=own), leader) for own in (0.01, 0.02, 0.03, 0.5, np.inf)]
    assert starts == pytest.approx([0.2, 0, -0.2, -1, -1])


def test_the_priors_are_the_suites_results():
    results = map(json.loads, (ROOT / "benchmarks/suite/results.jsonl").read_text().splitlines())
    accuracies = {(each["set"], each["entrant"]): each["accuracy"] for each in results}
    errors = {(name, entrant): error for name, own in priors.read().items() for entrant, error in own.items()}
    assert errors == pytest.approx({key: 1 - accuracies[key] for key in errors})
    assert sum(each.regret < np.inf for each in priors.in_order(CANDIDATES, priors.read())) >= 5


def test_a_lead_is_a_paired_t_statistic_in_which_copies_count_once():
    ours, theirs = np.random.default_rng(0).exponential([[1], [1.3]], (2, 400))
    expected = stats.ttest_rel(theirs, ours).statistic

    def lead(copies, unscored=0):
        groups = np.arange(400 + unscored).repeat(copies)
        own, other = np.r_[ours, [np.nan] * unscored], np.r_[theirs, [9] * unscored]
        return Marks(own.repeat(copies), groups, 0, "").lead_over(Marks(other.repeat(copies), groups, 0, ""))

    assert [lead(1), lead(6), lead(1, unscored=50)] == pytest.approx([expected] * 3, rel=0.01)


@pytest.mark.parametrize(("loss", "leads"), [(0.3, True), (0.68, False)], ids=["it has learnt", "it guesses"])
def test_a_brief_training_beats_a_probe_that_is_a_tenth_better_only_if_it_has_learnt(loss, leads):
    rows = np.arange(450)
    index = from_arrays(np.zeros((450, 2, 2, 1), np.uint8), rows % 2).index
    sample = Sample(index, rows // 150, [0, 1, 2], rows < 0, images=None)
    plan = SimpleNamespace(model=SimpleNamespace(task=SingleLabel("ab", LossSettings())))
    losses = loss * np.random.default_rng(0).uniform(0.8, 1.2, 450)
    probe = trials.Trial(None, plan, None, None, Marks(0.9 * losses, rows, 0, ""), None)
    brief = Marks(losses, rows, 0, "")
    trained = probe._replace(marks=brief, discount=trials.discount_of(brief, plan, sample))
    assert (trained.lead_over(probe) > 0) == leads


def _arrows(pixels, labels):
    pixels[labels == 1] = pixels[labels == 1, :, ::-1]


def _any_way_up(pixels, labels):
    pixels[labels == 1] *= -1
    pixels += np.rot90(pixels, 1, (1, 2)) + np.rot90(pixels, 2, (1, 2)) + np.rot90(pixels, 3, (1, 2))
    pixels += pixels[:, :, ::-1]
    pixels /= 4


def _left_and_right_alike(pixels, labels):
    pixels += pixels[:, :, ::-1]
    pixels[labels == 1] = pixels[labels == 1, ::-1]
    pixels /= 2


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (_arrows, {"mirror": False}),
        (_left_and_right_alike, {"mirror": True}),
        (_any_way_up, {"mirror": True, "turns": "quarter"}),
    ],
)
def test_mirrors_and_turns_are_taken_only_where_they_help(arrange, expected):
    """The features are the pixels: a faint pattern in much noise."""
    rng, labels = np.random.default_rng(0), np.arange(450) % 2
    patterns = np.tile(rng.normal(0, 3, (1, 20, 20, 1)), (450, 1, 1, 1))
    arrange(patterns, labels)
    examples = from_arrays(np.uint8(128 + patterns + rng.normal(0, 20, patterns.shape)), labels)
    shared = SimpleNamespace(for_plan=lambda plan: examples.pixels)
    sample = Sample(examples.index, np.arange(450) // 150, [0, 1, 2], np.ones(450, bool), shared)

    def features(own):
        return np.float32(own.read(np.arange(450)).reshape(450, -1))

    plan = SimpleNamespace(model=SimpleNamespace(task=SingleLabel("ab", LossSettings())))
    scout = SimpleNamespace(plan=plan, features_of=features, probe=SimpleNamespace(features=features))
    plans = SimpleNamespace(config=make_config(recipe="auto"))
    assert views.mirrors_and_turns(plans, scout, sample) == expected


def test_the_clock_stands_still_while_the_kernels_compile(monkeypatch):
    machine = SimpleNamespace(now=5.0, monotonic=lambda: machine.now)

    def build(*_):
        machine.now += 30
        return "libc.so.6"

    monkeypatch.setattr(budget, "time", machine)
    monkeypatch.setattr(one_off, "time", machine)
    monkeypatch.setattr(compiler, "find", lambda *_: None)
    monkeypatch.setattr(compiler, "build", build)
    clock = budget.Clock(started=0, minutes=1)
    assert loading.photo_library()
    assert (machine.now, clock.elapsed) == (35, pytest.approx(5))


class Clocked:
    """A run of 100 steps that has 100 seconds, and a warm-up of 20 steps."""

    step, total_steps, left, saved = 0, 100, 100.0, None

    def save(self):
        self.saved = self.step

    def ends_at(self, secs_of_step):
        keeper = Timekeeper(lambda: self.left, restart_secs=4, warmup=20, most=150)
        keeper.on_start(self)
        for self.step in range(1, self.total_steps + 1):  # noqa: B020
            self.left -= (secs := secs_of_step(self.step))
            try:
                keeper.after_steps(self, StepReport(1, secs, [], None))
            except OtherLength as other:
                assert self.saved == self.step
                return self.step, other.steps, keeper.was_cut_short
        return None


def test_the_length_is_settled_after_the_warm_up_and_cut_only_at_the_deadline():
    assert Clocked().ends_at(lambda step: 0.85 + 5 * (step == 1)) is None
    assert Clocked().ends_at(lambda step: 1.2 if step <= 8 else 0.85) is None  # a slow start is no reason for fewer
    assert Clocked().ends_at(lambda step: 2) == (20, 45, False)  # 92 % of 60 seconds, less the restart
    assert Clocked().ends_at(lambda step: 0.1) == (20, 150, False)
    step, length, was_cut_short = Clocked().ends_at(lambda step: 0.875 if step <= 60 else 2.5)
    assert (step, length, was_cut_short) == (79, 79, True)
