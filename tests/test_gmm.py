import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import ShrunkCovariance
from sklearn.mixture import GaussianMixture

from gmm import compute_log_likelihood, fit_gmm


def generate_clusters(row_count=300, feature_count=6):
    torch.manual_seed(0)
    mixing = torch.randn(feature_count, feature_count, dtype=torch.float64)
    x = torch.randn(row_count, feature_count, dtype=torch.float64) @ mixing
    x[::3] += 2
    return x


@pytest.mark.filterwarnings("ignore:Best performing")
def test_fit_gmm_matches_sklearn():
    x = generate_clusters(4500, 70)  # more than one chunk of rows, and one block of features
    initial = fit_gmm(x, 3, max_iterations=0)
    mixture = fit_gmm(x, 3, max_iterations=15, tolerance=0)
    oracle = GaussianMixture(
        3,
        max_iter=15,
        tol=0,
        weights_init=initial.weights.numpy(),
        means_init=initial.means.numpy(),
        precisions_init=torch.cholesky_inverse(initial.cholesky_factors).numpy(),
    ).fit(x.numpy())
    covariances = mixture.cholesky_factors @ mixture.cholesky_factors.mT
    np.testing.assert_allclose(covariances, oracle.covariances_, atol=1e-8)
    expected = oracle.score_samples(x.numpy())
    np.testing.assert_allclose(compute_log_likelihood(mixture, x), expected, rtol=1e-9)


def test_fit_gmm_shrinkage_matches_sklearn():
    x = generate_clusters(10, 20)
    (factor,) = fit_gmm(x, 1, shrinkage=0.3).cholesky_factors
    expected = ShrunkCovariance(shrinkage=0.3).fit(x.numpy()).covariance_ + 1e-6 * np.eye(20)
    np.testing.assert_allclose(factor @ factor.T, expected, atol=1e-10)


@given(
    row_count=st.integers(1, 12),
    feature_count=st.integers(1, 40),
    component_count=st.integers(1, 3),
    shrinkage=st.sampled_from([0, 0.3]),
    scale=st.sampled_from([0, 1]),
)
def test_fit_gmm_survives_degenerate_data(
    row_count, feature_count, component_count, shrinkage, scale
):
    x = scale * generate_clusters(row_count, feature_count).repeat(2, 1)
    x[:, 0] = 3
    mixture = fit_gmm(x, component_count, shrinkage)
    near = compute_log_likelihood(mixture, x)
    far = compute_log_likelihood(mixture, x + 1000)
    assert near.isfinite().all() and far.isfinite().all()
    assert far.max() < near.min()


def test_fit_gmm_depends_on_its_seed():
    x = generate_clusters()
    assert fit_gmm(x, 4, seed=1).means.equal(fit_gmm(x, 4, seed=1).means)
    assert not fit_gmm(x, 4, seed=1).means.equal(fit_gmm(x, 4, seed=2).means)
