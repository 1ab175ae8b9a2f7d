from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hmean
from sklearn.metrics import roc_auc_score

from evaluate import compute_auc, compute_metrics
from pipeline.metrics import Trial

MACHINES = ["fan/a", "fan/b", "pump/a"]
DOMAINS = ["source", "target"]
SCORE_LISTS = st.lists(st.integers(0, 6), min_size=1, max_size=40)


def compute_sklearn_auc(trials, max_fpr=None):
    return roc_auc_score([t.label for t in trials], [t.score for t in trials], max_fpr=max_fpr)


def generate_trials(year):
    rng = np.random.default_rng(year)
    return [
        Trial(machine, year, domain, label, round(rng.normal(label), 1), 0)
        for machine, domain, label in product(MACHINES, DOMAINS if year > 2020 else [""], (0, 1))
        for _ in range(rng.integers(15, 30))
    ]


@given(SCORE_LISTS, SCORE_LISTS, st.sampled_from([0.1, 0.35, 1.0]))
def test_compute_auc_matches_sklearn_with_ties(normal_scores, anomalous_scores, max_fpr):
    labels = [0] * len(normal_scores) + [1] * len(anomalous_scores)
    scores = normal_scores + anomalous_scores
    expected = roc_auc_score(labels, scores, max_fpr=max_fpr)
    assert compute_auc(labels, scores, max_fpr) == pytest.approx(expected, abs=1e-12)


def test_compute_metrics_2020_averages_each_types_ids():
    trials = generate_trials(2020)
    metrics = compute_metrics(trials)
    for key, max_fpr in (("auc", None), ("pauc", 0.1)):
        groups = [[t for t in trials if t.machine == name] for name in MACHINES[:2]]
        expected = np.mean([compute_sklearn_auc(group, max_fpr) for group in groups])
        assert metrics["types"]["fan"][key] == pytest.approx(expected)
    assert "official_hmean" not in metrics["overall"]


def test_compute_metrics_2021_ranks_within_each_domain():
    trials = generate_trials(2021)
    parts = [
        compute_sklearn_auc([t for t in trials if (t.machine, t.domain) == (name, domain)], max_fpr)
        for name, domain, max_fpr in product(MACHINES, DOMAINS, (None, 0.1))
    ]
    assert compute_metrics(trials)["overall"]["official_hmean"] == pytest.approx(hmean(parts))


def test_compute_metrics_2022_gives_the_official_score_and_both_hmeans():
    trials = generate_trials(2022)
    parts = []
    areas = {}
    for name in MACHINES:
        group = [t for t in trials if t.machine == name]
        for domain in DOMAINS:
            parts.append(compute_sklearn_auc([t for t in group if t.label or t.domain == domain]))
        parts.append(compute_sklearn_auc(group, 0.1))
        areas[name] = np.array([compute_sklearn_auc(group), compute_sklearn_auc(group, 0.1)])
    by_type = np.stack([(areas["fan/a"] + areas["fan/b"]) / 2, areas["pump/a"]])
    overall = compute_metrics(trials)["overall"]
    assert overall["official_hmean"] == pytest.approx(hmean(parts))
    assert overall["paper_hmean_auc"] == pytest.approx(hmean(by_type[:, 0]))
    assert overall["paper_hmean_pauc"] == pytest.approx(hmean(by_type[:, 1]))
    assert overall["paper_hmean"] == pytest.approx(hmean(by_type.flatten()))


def test_compute_metrics_floors_a_zero_auc_and_needs_both_labels():
    trials = [Trial("m", 2022, "source", 0, 1.0, 1), Trial("m", 2022, "source", 1, 0.0, 0)]
    assert 0 < compute_metrics(trials)["overall"]["official_hmean"] < 1e-15
    assert compute_metrics(trials[:1]) == {}
