"""A Gaussian mixture model (GMM) with full covariances, fitted by expectation-maximisation (EM).

This file stands alone. x is (rows, features) on the CPU. Everything is float64, because a
covariance of 256 features from a few dozen rows is too ill-conditioned for float32.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

REG_COVAR = 1e-6  # added to each variance, as scikit-learn does, so that Cholesky succeeds
MIN_RESPONSIBILITY = 1e-15
CHUNK_ROWS = 4096  # limits the size of intermediate results; chosen by timing
BLOCK_FEATURES = 64


class Mixture(NamedTuple):
    """The parameters of a GMM."""

    weights: Tensor  # (components,)
    means: Tensor  # (components, features)
    cholesky_factors: Tensor  # (components, features, features), lower: covariance = L @ L.T


def compute_log_peaks(mixture: Mixture) -> Tensor:
    """Return the log of each component's weighted density at its own mean, (components,)."""
    half_log_determinants = mixture.cholesky_factors.diagonal(dim1=1, dim2=2).log().sum(1)
    feature_count = mixture.means.shape[1]
    return mixture.weights.log() - half_log_determinants - feature_count * math.log(math.tau) / 2


def split_features(feature_count: int) -> list[slice]:
    """Return blocks of features. Products by block can skip a triangular matrix's zeros."""
    starts = range(0, feature_count, BLOCK_FEATURES)
    return [slice(start, start + BLOCK_FEATURES) for start in starts]


def invert_factor(factor: Tensor) -> Tensor:
    """Return the inverse of a lower Cholesky factor, which whitens the factor's covariance."""
    identity = torch.eye(len(factor), dtype=factor.dtype)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse


def compute_squared_distances(x: Tensor, mean: Tensor, factor: Tensor) -> Tensor:
    """Return each row's squared Mahalanobis distance, |L^-1 (row - mean)|^2, (rows,)."""
    inverse = invert_factor(factor)
    offset = -inverse @ mean[:, None]
    distances = mean.new_zeros(len(x))
    for rows, row_distances in zip(x.split(CHUNK_ROWS), distances.split(CHUNK_ROWS), strict=True):
        for block in split_features(len(mean)):
            whitened = offset[block].addmm(inverse[block, : block.stop], rows.T[: block.stop])
            row_distances += whitened.square_().sum(0)
    return distances


def compute_log_joint(mixture: Mixture, x: Tensor) -> Tensor:
    """Return log(weight * density) of each row under each component, (rows, components)."""
    components = zip(mixture.means, mixture.cholesky_factors, strict=True)
    distances = [compute_squared_distances(x.double(), mean, factor) for mean, factor in components]
    return compute_log_peaks(mixture) - torch.stack(distances, dim=1) / 2


def compute_log_likelihood(mixture: Mixture, x: Tensor) -> Tensor:
    """Return the log density of each row, (rows,)."""
    return compute_log_joint(mixture, x).logsumexp(1)


def run_e_step(mixture: Mixture, x: Tensor) -> tuple[Tensor, float]:
    """Return the responsibilities, (rows, components), and the mean log-likelihood."""
    log_joint = compute_log_joint(mixture, x)
    return log_joint.softmax(1), float(log_joint.logsumexp(1).mean())


def compute_covariance(x: Tensor, weights: Tensor) -> Tensor:
    """Return the covariance of x, (features, features), under (rows,) weights of sum 1."""
    mean = weights @ x
    covariance = x.new_zeros(len(mean), len(mean))
    for rows in (weights > MIN_RESPONSIBILITY).nonzero()[:, 0].split(CHUNK_ROWS):
        deviations = x.index_select(0, rows).sub_(mean).mul_(weights[rows, None].sqrt())
        for block in split_features(len(mean)):
            lower = covariance[block, : block.stop]
            lower.addmm_(deviations[:, block].T, deviations[:, : block.stop])
    return covariance.tril() + covariance.tril(-1).T


def run_m_step(
    x: Tensor, responsibilities: Tensor, total_covariance: Tensor, shrinkage: float = 0.0
) -> Mixture:
    """Return the maximum-likelihood mixture, each covariance shrunk towards a scaled identity."""
    counts = responsibilities.sum(0) + MIN_RESPONSIBILITY  # an empty component stays finite
    weights = counts / counts.sum()
    row_weights = (responsibilities / counts).T  # (components, rows)
    means = row_weights @ x

    largest, *others = weights.argsort(descending=True)
    covariances = x.new_zeros(len(means), *total_covariance.shape)
    for index in others:
        covariances[index] = compute_covariance(x, row_weights[index])
    # The last one needs no pass over x: x's total covariance is that between plus that within.
    between = compute_covariance(means, weights)
    within = torch.tensordot(weights, covariances, 1)
    covariances[largest] = (total_covariance - between - within) / weights[largest]

    for covariance in covariances:
        added_variance = shrinkage * covariance.diagonal().mean() + REG_COVAR
        covariance *= 1 - shrinkage
        covariance.diagonal().add_(added_variance)
    return Mixture(weights, means, torch.linalg.cholesky(covariances))


def init_responsibilities(x: Tensor, component_count: int, seed: int) -> Tensor:
    """Assign each row to one component by k-means from a k-means++ start, (rows, components)."""
    generator = torch.Generator().manual_seed(seed)
    centres = x[torch.randint(len(x), (1,), generator=generator)]
    while len(centres) < component_count:
        probabilities = torch.cdist(x, centres).amin(1).square() + 1e-300  # for identical rows
        index = torch.multinomial(probabilities, 1, generator=generator)
        centres = torch.cat([centres, x[index]])
    for _ in range(5):
        nearest = (centres.square().sum(1) - x @ (2 * centres.T)).argmin(1)  # less |row|^2
        responsibilities = torch.nn.functional.one_hot(nearest, component_count).double()
        centres = responsibilities.T @ x / responsibilities.sum(0).clamp(min=1)[:, None]
    return responsibilities


def fit_gmm(
    x: Tensor,
    component_count: int,
    shrinkage: float = 0.0,
    seed: int = 0,
    max_iterations: int = 100,
    tolerance: float = 1e-3,
) -> Mixture:
    """Run EM until the mean log-likelihood of x changes by less than tolerance."""
    x = x.double()
    total_covariance = compute_covariance(x, x.new_ones(len(x)) / len(x))
    if component_count == 1:  # one Gaussian has a closed form
        return run_m_step(x, x.new_ones(len(x), 1), total_covariance, shrinkage)
    responsibilities = init_responsibilities(x, component_count, seed)
    mixture = run_m_step(x, responsibilities, total_covariance, shrinkage)
    previous_log_likelihood = -math.inf
    for _ in range(max_iterations):
        responsibilities, log_likelihood = run_e_step(mixture, x)
        mixture = run_m_step(x, responsibilities, total_covariance, shrinkage)
        if abs(log_likelihood - previous_log_likelihood) < tolerance:
            break
        previous_log_likelihood = log_likelihood
    return mixture


if __name__ == "__main__":
    torch.manual_seed(0)
    example = fit_gmm(torch.cat([torch.randn(300, 2) - 3, torch.randn(100, 2) + 3]), 2)
    print(f"weights {example.weights.numpy().round(2)}, means\n{example.means.numpy().round(1)}")
