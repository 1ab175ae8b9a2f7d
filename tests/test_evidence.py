from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import signal, stats

from pipeline.evidence import Alarm, compute_z_score
from pipeline.verdicts import WindowScore, combine_window_scores
from scoring import Scorer, limit_outliers

NORMAL_QUANTILES = torch.from_numpy(stats.norm.isf(np.arange(1, 200) / 200))
SCORER = Scorer(None, None, None, NORMAL_QUANTILES)


def run_alarm(z_scores, hop=1):
    alarm = Alarm(window_seconds=10, correlation_seconds=10)
    states = []
    for z_score in z_scores:
        alarm.update(z_score, hop)
        states.append(alarm.is_raised)
    return np.array(states)


def generate_z_scores(seed, seconds):
    """Return standard normal values, correlated as 10 s windows at a hop of 1 s are."""
    noise = np.random.default_rng(seed).standard_normal(seconds + 9)
    return np.convolve(noise, np.ones(10) / 10**0.5, "valid")


def is_flagged(scores, scorer=SCORER):
    timeline = [WindowScore(10 * i, 10 * i + 10, score) for i, score in enumerate(scores)]
    score, threshold = combine_window_scores(timeline, scorer, 0.05)
    return score > threshold


def test_compute_z_score_is_the_identity_on_standard_normal_scores():
    scores = [-1.5, 0, 0.5, 1.5, 2]
    assert [compute_z_score(SCORER, score) for score in scores] == pytest.approx(scores, abs=0.15)


def test_alarm_is_rare_on_normal_sound():
    states = run_alarm(generate_z_scores(0, 100 * 3600))
    assert sum(new > old for old, new in pairwise(states)) <= 10


@pytest.mark.parametrize("hop", [0.5, 1, 3, 10, 30])
def test_alarm_ignores_one_bang(hop):
    times = np.arange(0, 200, hop)
    assert not run_alarm(np.where((times >= 60) & (times <= 70), 5, 0), hop).any()


@pytest.mark.parametrize("fault_seconds", [20, 3000])
def test_alarm_follows_a_loud_fault(fault_seconds):
    z_scores = generate_z_scores(1, fault_seconds + 200)
    z_scores[60 : 70 + fault_seconds] = 5
    raised_times = run_alarm(z_scores).nonzero()[0]
    assert raised_times[0] < 60 + 20
    assert 60 + fault_seconds < raised_times[-1] < 60 + fault_seconds + 30
    assert len(raised_times) == raised_times[-1] - raised_times[0] + 1


def test_alarm_holds_during_a_faint_fault_and_then_clears():
    for seed in range(10):
        z_scores = generate_z_scores(seed, 2400)
        z_scores[:1200] += 1.2
        states = run_alarm(z_scores)
        onset = states.argmax()
        assert 0 < onset < 300 and states[onset:1200].mean() > 0.8
        assert not states[-600:].any()


@pytest.mark.parametrize("window_count", [6, 30, 720])
@pytest.mark.parametrize("correlation", [0, 0.5])
def test_combine_window_scores_keeps_its_rate(window_count, correlation):
    noise = np.random.default_rng(0).standard_normal((100, window_count))
    recordings = signal.lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise)
    scorer = Scorer(None, None, None, NORMAL_QUANTILES, correlation)
    assert np.mean([is_flagged(scores, scorer) for scores in recordings]) < 0.1


@pytest.mark.parametrize("window_count", [6, 30, 150])
def test_combine_window_scores_keeps_its_rate_under_a_heavy_tail(window_count):
    rng = np.random.default_rng(0)
    decisions = []
    for _ in range(200):
        calibration_scores = limit_outliers(torch.from_numpy(rng.standard_t(5, 100)))
        scorer = Scorer(None, None, None, calibration_scores)
        decisions.append(is_flagged(rng.standard_t(5, window_count), scorer))
    assert np.mean(decisions) < 0.1


def test_combine_window_scores_flags_a_faint_lasting_fault():
    assert not is_flagged([1.7] * 3)
    assert is_flagged([1.7] * 30)
    assert is_flagged([1.7] * 720)
