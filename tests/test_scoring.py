import numpy as np
import pytest
import torch
from scipy import signal
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn.covariance import ShrunkCovariance

from pipeline.adaptation import recentre_scorer
from pipeline.outliers import detect_contamination
from scoring import (
    POOLINGS,
    Scorer,
    ScoringConfig,
    fit_neighbour_index,
    fit_scorer,
    limit_outliers,
    pool,
    pool_modulation,
    pool_peak,
    pool_tone,
    pool_whistle,
    widen_tail,
)

KNN = ScoringConfig("knn", shrinkage=0.7, suspects=20)
GAUSSIAN = ScoringConfig(components=1, shrinkage=0.4)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def compute_flagged_rate(scorer, *pooled):
    return float((scorer.score(list(pooled)) > scorer.threshold(0.05)).double().mean())


def test_pool_peak_is_the_mean_of_each_groups_largest_frames():
    x = torch.randn(2, 64, 100)
    groups = x.numpy().reshape(2, 32, 2, 100).mean(2)
    np.testing.assert_allclose(pool_peak(x), np.sort(groups)[:, :, -8:].mean(2), atol=1e-6)


def test_pool_shows_a_click_in_the_peak_and_hardly_in_the_mean():
    residual = torch.zeros(1, 64, 800)
    residual[0, :2, 100:108] = 5
    vectors = pool(0 * residual, residual, ScoringConfig(pooling=tuple(POOLINGS)))
    pooled = {name: vector[0] for name, vector in zip(POOLINGS, vectors, strict=True)}
    assert float(pooled["mean"][0]) == pytest.approx(0.05)
    assert pooled["peak"][:2].tolist() == [5, 0]
    assert pooled["change"][0] > pooled["change"][1]
    assert not pooled["input_peak"].any()


def test_pool_shows_a_steady_band_in_its_half_and_in_min_flux():
    x = torch.tensor([0.0, 2.0]).repeat(1, 64, 50)
    x[0, 40] = torch.tensor([3.0, 3.25]).repeat(50)
    config = ScoringConfig(pooling=("low_mean", "high_mean", "min_flux"))
    (low_mean,), (high_mean,), (min_flux,) = pool(x, x, config)
    assert low_mean.tolist() == [1] * 32
    assert high_mean.tolist() == [1] * 8 + [3.125] + [1] * 23
    assert min_flux.tolist() == pytest.approx([np.log(0.25)], abs=1e-5)


def test_pool_shows_a_missing_tone_in_the_deficit_and_a_hiss_in_the_input():
    x = torch.zeros(1, 64, 100)
    x[0, 48:] = 0.5  # a hiss, which the network has reconstructed
    residual = torch.zeros(1, 64, 100)
    residual[0, 3] = torch.tensor([-3.0, 1.0]).repeat(50)
    residual[0, 5] = 2  # a tone in the background
    config = ScoringConfig(pooling=("low_deficit", "input_high_mean"))
    (deficit,), (high_mean,) = pool(x, residual, config)
    assert deficit.tolist() == [0] * 3 + [-1] + [0] * 28
    assert high_mean.tolist() == [0] * 16 + [0.5] * 16


@pytest.mark.parametrize(("step", "expected_top"), [(0.1, [3, 2, 1]), (1, [12, 8, 4])])
def test_widen_tail_scales_only_a_narrow_tail(step, expected_top):
    scores = step * torch.arange(3.0, -9, -1).double()
    widened = widen_tail(Scorer(None, None, None, scores)).calibration_scores
    assert (4 * widened[:3]).tolist() == pytest.approx(expected_top)
    assert widened[3:].tolist() == scores[3:].tolist()


def test_fit_scorer_tolerates_a_small_change_of_a_constant_min_flux():
    flux = 0.01 * torch.randn(40, 1, generator=torch.Generator().manual_seed(0)).double()
    scorer = fit_scorer([flux], ScoringConfig("knn", ("min_flux",), shrinkage=0.3))
    small_change, tone = scorer.score([torch.tensor([[-0.1], [-1.0]]).double()])
    assert small_change < 2 and tone > 5


def test_recentre_scorer_moves_every_pooling_but_a_single_feature():
    generator = torch.Generator().manual_seed(0)
    pooled = [torch.randn(50, size, generator=generator).double() for size in (8, 1)]
    scorer = fit_scorer(pooled, ScoringConfig("knn", ("mean", "min_flux"), shrinkage=0.3))
    moved = [pooled[0] + 5, pooled[1]]
    recentred = recentre_scorer(scorer, [moved[0], moved[1][:3]])
    torch.testing.assert_close(recentred.score(moved), scorer.score(pooled), atol=1e-3, rtol=0)


def test_pool_modulation_matches_welchs_method():
    x = torch.randn(1, 32, 600)
    groups = x[0].numpy().reshape(8, 4, 600).mean(1)
    _, power = signal.welch(groups, nperseg=128, scaling="spectrum", return_onesided=False)
    expected = np.log((power[:, 1:65] * 64**2).reshape(8, 16, 4).mean(2))
    np.testing.assert_allclose(pool_modulation(x)[0, :128], expected.flatten(), atol=1e-4)


def test_pool_tone_is_lowest_in_the_band_of_a_steady_tone():
    x = torch.randn(1, 128, 600)
    x[0, 50] *= 0.1
    flux = pool_tone(x)[0, :128]
    assert float(flux[50] - flux.median()) == pytest.approx(50 * np.log(0.1), rel=0.05)


def test_pool_whistle_needs_a_narrow_loud_and_passing_tone():
    db = torch.zeros(5, 128, 600)
    db[0, 50, 100:200] = 30
    db[1, 50, 100:200] = 15  # too faint
    db[2, 50, 100:108] = 30  # too brief
    db[3, 30:70, 100:200] = 30  # too wide
    db[4, 50] = 30  # steady
    expected = torch.zeros(5, 32)
    expected[0, 50 // 4] = 30 - 18
    torch.testing.assert_close(pool_whistle(db / 16), expected)


def test_pool_gives_l1_and_l2_errors():
    residual = torch.tensor([[[1.0, -3.0]]])
    assert float(pool(residual, residual, ScoringConfig("l1"))[0]) == 2
    assert float(pool(residual, residual, ScoringConfig("l2"))[0]) == 5


def test_score_is_the_negative_log_likelihood_from_the_peak():
    x = sample_normal(50, 3)
    oracle = multivariate_normal(x.mean(0), x.T.cov(correction=0))
    expected = oracle.logpdf(x.mean(0)) - oracle.logpdf(x)
    actual = fit_scorer([x], ScoringConfig(components=1)).score([x])
    assert actual.tolist() == pytest.approx(expected, rel=1e-4)


def test_fit_scorer_seeds_the_gmm():
    x = sample_normal(60, 3)
    means = [fit_scorer([x], ScoringConfig(), seed).model.mixture.means for seed in (0, 0, 1)]
    assert means[0].equal(means[1])
    assert not means[0].equal(means[2])


def test_compute_distance_matches_scipy():
    x = sample_normal(40, 10) * torch.arange(1, 11)
    queries = sample_normal(5, 10)
    precision = ShrunkCovariance(shrinkage=0.7).fit(x.numpy()).precision_
    radii = np.sort(cdist(x, x, "mahalanobis", VI=precision))[:, 1:9].mean(1)
    expected = np.sort(cdist(queries, x, "mahalanobis", VI=precision) / radii)[:, :4].mean(1)
    actual = fit_neighbour_index(x, 0.7).compute_distance(queries)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("config", [KNN, GAUSSIAN])
@pytest.mark.parametrize(("clip_count", "low", "high"), [(7, 0.0005, 0.09), (60, 0.02, 0.08)])
def test_threshold_keeps_its_rate_on_new_clips(config, clip_count, low, high):
    scorers = [fit_scorer([sample_normal(clip_count, 80)], config) for _ in range(40)]
    rates = [compute_flagged_rate(scorer, sample_normal(300, 80)) for scorer in scorers]
    assert low < np.mean(rates) < high


def test_add_examples_never_raises_a_distance():
    index = fit_neighbour_index(sample_normal(40, 30), 0.7)
    extended = index.add_examples(sample_normal(15, 30).repeat(4, 1))
    queries = sample_normal(50, 30)
    assert (extended.compute_distance(queries) <= index.compute_distance(queries) + 1e-9).all()


def test_compute_p_value_inverts_threshold():
    scorer = fit_scorer([sample_normal(200, 8)], KNN)
    rates = [0.9, 0.5, 0.2, 0.05, 1e-3, 1e-6]
    actual = [scorer.compute_p_value(scorer.threshold(rate)) for rate in rates]
    assert actual == pytest.approx(rates, rel=0.03)


def test_fit_scorer_learns_a_state_of_ten_clips_among_a_thousand():
    x = sample_normal(1000, 40)
    x[-10:, :10] += 8
    rare_clips = sample_normal(200, 40)
    rare_clips[:, :10] += 8
    scorer = fit_scorer([x], KNN)
    assert compute_flagged_rate(scorer, rare_clips) < 0.2
    assert compute_flagged_rate(scorer, -rare_clips) == 1


def test_fuse_is_not_diluted_by_uninformative_poolings():
    config = ScoringConfig("knn", ("peak", "change", "tone", "modulation"), shrinkage=0.7)
    scorer = fit_scorer([sample_normal(200, size) for size in (8, 128, 128, 128)], config)
    noise = [sample_normal(200, 128) for _ in range(3)]
    assert compute_flagged_rate(scorer, sample_normal(200, 8) + 2, *noise) > 0.9


def test_fit_scorer_allows_for_drift():
    x = sample_normal(500, 100) + 0.7 * torch.linspace(0, 1, 500)[:, None]
    assert compute_flagged_rate(fit_scorer([x[:350]], KNN), x[350:]) < 0.1


def test_fit_scorer_holds_out_contiguous_folds():
    x = sample_normal(10, 40).repeat_interleave(8, dim=0) + 0.1 * sample_normal(80, 40)
    assert compute_flagged_rate(fit_scorer([x], GAUSSIAN), sample_normal(200, 40)) < 0.5


@pytest.mark.parametrize(
    ("indices", "is_faulty"),
    [([], False), ([7], True), ([3, 30, 70], True), ([40, 41, 42, 43, 44], True)]
    + [([3, 20, 40, 60, 80], False), (list(range(50, 59)), False)],
)
def test_detect_contamination_separates_isolated_faults_from_recurring_states(indices, is_faulty):
    x = sample_normal(100, 200)
    x[indices, :20] += 8
    found = detect_contamination([x], KNN)[2].nonzero()[:, 0].tolist()
    assert found == (indices if is_faulty else [])


@pytest.mark.parametrize(
    ("score_count", "far_count", "is_clamped"),
    [(25, 1, True), (25, 5, False), (60, 6, True), (60, 7, False), (630, 20, False)],
)
def test_limit_outliers_keeps_a_heavy_tail(score_count, far_count, is_clamped):
    scores = torch.linspace(0, 1, score_count).double()
    scores[:far_count] = 50
    limited = limit_outliers(scores)
    assert limited[0] < 3 if is_clamped else limited[0] == 50
    assert limited[far_count:].equal(scores[far_count:].flip(0))
