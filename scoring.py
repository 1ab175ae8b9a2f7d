"""Turn residuals into anomaly scores (Section 2.3): temporal pooling, scorers and thresholds.

The paper pools the residual by its mean, and scores it with a GMM. The default pools in several
ways, and scores each pooling by its distance to the nearest normal clips.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from features import UNIT_DB
from gmm import Mixture, compute_log_likelihood, compute_log_peaks, fit_gmm, invert_factor

type Pooled = list[Tensor]  # one (clips, features) for each pooling, in float64 on the CPU

GROUP_COUNT = 32  # of adjacent bands, for the poolings that use single frames
PEAK_FRAMES = 8
WHISTLE_FRAMES = 32
WHISTLE_DB = 18  # tones in a factory's background are mostly shorter or fainter
MODULATION_FRAMES = 128
# These balance the parts of a pooling, which have different units.
CHANGE_WEIGHT = 6
FLUX_WEIGHT = 50
WHISTLE_WEIGHT = 8

NEIGHBOUR_COUNT = 4  # that a score is averaged over
RADIUS_NEIGHBOUR_COUNT = 8  # that an example's radius is averaged over
MAX_EXAMPLES = 2000
FOLD_COUNT = 10
MAX_OUTLIER_COUNT = 10
MIN_TAIL_SCALE = 0.5  # of standardised scores; a standard normal's top quarter has 0.6
DRIFT_EXTRAPOLATION = 4  # under a linear trend, twice the interval gives 4 times the excess
MAX_DRIFT = 0.15  # of a typical distance; a larger difference is a change of state


@dataclass(frozen=True)
class ScoringConfig:
    """The pooling and the scorer. The defaults are the paper's."""

    scorer: str = "gmm"  # or "knn", or "l1" or "l2": the residual's mean magnitude or mean square
    pooling: tuple[str, ...] = ("mean",)
    mean_weight: float = 0.4  # of "mean", where a GMM takes several poolings
    components: int = 2  # of the GMM
    shrinkage: float = 0.0  # of each covariance, towards a scaled identity
    suspects: int = 0  # the maximum number of training clips that may be excluded as faulty
    false_alarm_rate: float = 0.05


# Temporal pooling. Each function takes (clips, bands, frames) to (clips, features).


def group_bands(x: Tensor, group_count: int = GROUP_COUNT) -> Tensor:
    """Average adjacent bands, because one band of one frame is dominated by noise."""
    return torch.unflatten(x, -2, (group_count, -1)).mean(-2)


def pool_deficit(residual: Tensor) -> Tensor:
    """Return the negative part of the mean residual. Background noise only adds power."""
    return residual.mean(-1).clamp(max=0)


def pool_peak(x: Tensor) -> Tensor:
    """Return the mean of each band group's PEAK_FRAMES largest values."""
    return group_bands(x).topk(PEAK_FRAMES, sorted=False).values.mean(-1)


def pool_change(x: Tensor) -> Tensor:
    """Return the log standard deviation of each band group's frame-to-frame differences."""
    return (group_bands(x).diff().std(-1) + 1e-6).log()


def pool_modulation(x: Tensor) -> Tensor:
    """Return the log power of 8 band groups at 16 rates of fluctuation, and pool_change."""
    groups = group_bands(x, 8)
    frame_count = min(MODULATION_FRAMES, x.shape[2])
    segments = groups.unfold(2, frame_count, frame_count // 2)  # (clips, 8, segments, frames)
    segments = segments - segments.mean(3, keepdim=True)
    segments = segments * torch.hann_window(frame_count, device=x.device)
    power = torch.fft.rfft(segments, MODULATION_FRAMES).abs().square().mean(2)
    spectrum = power[:, :, 1:].unflatten(2, (16, -1)).mean(3)
    return torch.cat([(spectrum + 1e-8).log().flatten(1), CHANGE_WEIGHT * pool_change(x)], dim=1)


def pool_whistle(x: Tensor) -> Tensor:
    """Return by how many dB beyond WHISTLE_DB a passing tone stands out, in each band group."""
    smoothed = x.unfold(2, min(WHISTLE_FRAMES, x.shape[2]), WHISTLE_FRAMES // 4).mean(3)
    rise = smoothed - smoothed.quantile(0.25, dim=2, keepdim=True)
    padded = F.pad(rise, (0, 0, 3, 3), "replicate")
    prominence = rise - torch.maximum(padded[:, :-6], padded[:, 6:])  # over 3 bands down and up
    excess_db = (UNIT_DB * prominence.amax(2) - WHISTLE_DB).relu()
    return torch.unflatten(excess_db, 1, (GROUP_COUNT, -1)).amax(2)


def pool_flux(x: Tensor) -> Tensor:
    """Return each band's log spectral flux, which a steady tone lowers."""
    return (x.diff().abs_().mean(-1) + 1e-6).log()


def pool_tone(x: Tensor) -> Tensor:
    """Return pool_flux and pool_whistle."""
    return torch.cat([FLUX_WEIGHT * pool_flux(x), WHISTLE_WEIGHT * pool_whistle(x)], dim=1)


# Each takes the rescaled input x and its residual.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda x, residual: residual.mean(-1),  # the paper's: stationary faults
    # Background noise in one half of the bands does not dilute a fault in the other.
    "low_mean": lambda x, residual: residual.chunk(2, dim=1)[0].mean(-1),
    "high_mean": lambda x, residual: residual.chunk(2, dim=1)[1].mean(-1),
    "low_deficit": lambda x, residual: pool_deficit(residual.chunk(2, dim=1)[0]),  # missing tones
    "peak": lambda x, residual: pool_peak(residual),
    "change": lambda x, residual: pool_change(residual),
    # The network reconstructs these faults too well, so they are pooled from its input.
    "input_high_mean": lambda x, residual: x.chunk(2, dim=1)[1].mean(-1),  # a broad hiss
    "input_peak": lambda x, residual: pool_peak(x),  # clicks
    "modulation": lambda x, residual: pool_modulation(x),  # rattles and periodic impacts
    "whistle": lambda x, residual: pool_whistle(x),  # passing tones
    "tone": lambda x, residual: pool_tone(x),  # steady and passing tones
    "min_flux": lambda x, residual: pool_flux(x).amin(1, keepdim=True),  # one loud, steady tone
}
# Standard deviations in favour of the poolings that show most faults
POOLING_BIASES = {"input_peak": 1.0, "mean": 1.0, "modulation": 1.0, "tone": 0.5}
# The smallest deviation of a pooling with one feature, in that feature's unit. Tens of clips
# can span much less than normal sound does, and a loud tone lowers min_flux by 1 to 2.
MIN_DEVIATIONS = {"min_flux": 0.05}
# The spectrum drifts over time. The other poolings differ between operating states instead.
DRIFTING_POOLINGS = ("mean", "low_mean", "high_mean", "low_deficit", "input_high_mean")
DECIBEL_POOLINGS = ("whistle", "tone")  # these need x in units of UNIT_DB


def pool(x: Tensor, residual: Tensor, config: ScoringConfig, unit_db: float = UNIT_DB) -> Pooled:
    """Pool x and its residual over time. Both are (clips, bands, frames), in units of unit_db."""
    if config.scorer == "l1":
        pooled = [residual.abs().mean((1, 2))[:, None]]
    elif config.scorer == "l2":
        pooled = [residual.square().mean((1, 2))[:, None]]
    else:
        pooled = []
        for name in config.pooling:
            needs_decibels = name in DECIBEL_POOLINGS and unit_db != UNIT_DB
            pooled.append(
                POOLINGS[name](x * (unit_db / UNIT_DB) if needs_decibels else x, residual)
            )
    return [vectors.cpu().double() for vectors in pooled]


def select_rows(pooled: Pooled, rows: Tensor) -> Pooled:
    """Index every pooling by rows, a mask or a list of indices."""
    return [vectors[rows] for vectors in pooled]


# The paper's scorer


def compute_feature_scales(pooled: Pooled, config: ScoringConfig) -> Tensor:
    """Return a factor for each feature, so that poolings in different units can be joined."""
    if len(pooled) == 1:
        return torch.ones_like(pooled[0][0])
    scales = []
    for name, vectors in zip(config.pooling, pooled, strict=True):
        weight = config.mean_weight if name == "mean" else 1.0
        if name != "whistle":  # which is zero in normal clips, and so has no variance
            weight /= float(vectors.var(0).median() + 1e-12) ** 0.5
        scales.append(torch.full_like(vectors[0], weight))
    return torch.cat(scales)


class MixtureModel(NamedTuple):
    """One GMM over all poolings, concatenated. L1 and L2 have no mixture."""

    feature_scales: Tensor
    mixture: Mixture | None

    @property
    def feature_count(self) -> int:
        return len(self.feature_scales)

    def compute_distances(self, pooled: Pooled) -> Tensor:
        """Return the negative log-likelihood (Section 2.3), or the L1 or L2 error, (clips, 1).

        The likelihood is relative to the mixture's peak. That constant changes no ranking, and
        makes scores comparable between mixtures that were fitted on different clips.
        """
        vectors = torch.cat(pooled, dim=1) * self.feature_scales
        if self.mixture is None:
            return vectors
        log_peak = compute_log_peaks(self.mixture).logsumexp(0)
        return (log_peak - compute_log_likelihood(self.mixture, vectors))[:, None]


# The default scorer


class NeighbourIndex(NamedTuple):
    """The normal clips of one pooling, whitened, so that distances are Mahalanobis distances."""

    mean: Tensor  # (features,)
    whitening: Tensor  # (features, features)
    examples: Tensor  # (examples, features)
    radii: Tensor  # (examples,): each example's mean distance to its own neighbours

    def whiten(self, vectors: Tensor) -> Tensor:
        """Transform (clips, features) into the space of the examples."""
        return (vectors.float() - self.mean) @ self.whitening

    def add_examples(self, vectors: Tensor) -> "NeighbourIndex":
        """Return the index with (clips, features) added. Earlier examples keep their radii."""
        new_examples = self.whiten(vectors)
        examples = torch.cat([self.examples, new_examples])
        count = min(RADIUS_NEIGHBOUR_COUNT + 1, len(examples))
        nearest = torch.cdist(new_examples, examples).topk(count, largest=False).values
        new_radii = nearest[:, 1:].mean(1).clamp(min=0.1)  # the nearest is the example itself
        return self._replace(examples=examples, radii=torch.cat([self.radii, new_radii]))

    def compute_distance(self, vectors: Tensor) -> Tensor:
        """Return each clip's mean distance to its nearest examples, (clips,).

        Each distance is divided by its example's radius. A rare operating state has few and
        scattered examples, and so tolerates larger distances than a common one.
        """
        distances = torch.cdist(self.whiten(vectors).double(), self.examples.double()) / self.radii
        count = min(NEIGHBOUR_COUNT, len(self.examples))
        return distances.topk(count, largest=False).values.mean(1)


def fit_neighbour_index(vectors: Tensor, shrinkage: float) -> NeighbourIndex:
    """Index normal (clips, features), whitened by their shrunk covariance."""
    _, (mean,), (factor,) = fit_gmm(vectors, 1, shrinkage)
    whitening = invert_factor(factor).T
    no_examples = torch.empty(0, len(mean))
    index = NeighbourIndex(mean.float(), whitening.float(), no_examples, torch.empty(0))
    return index.add_examples(vectors[:: 1 + (len(vectors) - 1) // MAX_EXAMPLES])


class NeighbourModel(NamedTuple):
    """One nearest-neighbour index for each pooling."""

    indexes: list[NeighbourIndex]

    @property
    def feature_count(self) -> int:
        return sum(len(index.mean) for index in self.indexes)

    def compute_distances(self, pooled: Pooled) -> Tensor:
        """Return each clip's distance in each pooling, (clips, poolings)."""
        pairs = zip(self.indexes, pooled, strict=True)
        return torch.stack([index.compute_distance(vectors) for index, vectors in pairs], dim=1)


# Scores and thresholds, for either model


@dataclass(frozen=True)
class Scorer:
    """Scores one machine's clips of one length, and gives thresholds for those scores."""

    model: MixtureModel | NeighbourModel
    baselines: Tensor  # (distances,): subtracted from each of the model's distances
    deviations: Tensor  # (distances,): and then divided by
    calibration_scores: Tensor = torch.empty(0)  # of held-out normal clips, in descending order
    autocorrelation: float = 0.0  # between the scores of consecutive normal clips

    def fuse(self, distances: Tensor) -> Tensor:
        """Return the soft maximum of the standardised (clips, distances), (clips,).

        Under a maximum, a pooling that misses a fault does not dilute one that shows it.
        """
        standardised = (distances - self.baselines) / self.deviations
        return (2 * standardised).logsumexp(1) / 2

    def score(self, pooled: Pooled, frame_fractions: Tensor | float = 1.0) -> Tensor:
        """Return the anomaly score of each clip, (clips,).

        frame_fractions, (clips, 1), is below 1 for a clip that has lost frames, as to a dropout.
        Pooling fewer frames is noisier. That increases distances by up to 1 / sqrt(fraction) on
        average, and raises their variance. Scaling by the whole fraction allows for both.
        """
        return self.fuse(self.model.compute_distances(pooled) * frame_fractions)

    def fit_tail(self) -> tuple[int, float, float, float]:
        """Model the top quarter of the calibration scores as an exponential tail.

        Return its number of scores, its start, its probability, and the sum of its excesses.
        """
        scores = self.calibration_scores
        count = min(max(len(scores) // 4, 3), len(scores) - 1)
        tail_start = float(scores[count])
        excess = float((scores[:count] - tail_start).sum())
        return count, tail_start, (count + 1) / (len(scores) + 1), max(excess, 1e-12)

    def threshold(self, rate: float) -> float:
        """Return the score that a new normal clip exceeds with probability rate.

        The tail's scale is uncertain. Averaging over it turns the exponential into a power law.
        """
        count, tail_start, tail_rate, excess = self.fit_tail()
        if rate > tail_rate:
            return min(float(self.calibration_scores.quantile(1 - rate)), tail_start)
        return float(tail_start + excess * ((tail_rate / rate) ** (1 / count) - 1))

    def compute_p_value(self, score: float) -> float:
        """Return the probability that a new normal clip exceeds score: the inverse of threshold."""
        count, tail_start, tail_rate, excess = self.fit_tail()
        if score > tail_start:
            return tail_rate * (1 + (score - tail_start) / excess) ** -count
        higher_count = int((self.calibration_scores >= score).sum())
        return (higher_count + 0.5) / (len(self.calibration_scores) + 1)


def fit_model(pooled: Pooled, config: ScoringConfig, seed: int) -> MixtureModel | NeighbourModel:
    """Fit the GMM, or the nearest-neighbour indexes, on the pooled residuals of normal clips."""
    if config.scorer == "knn":
        indexes = [fit_neighbour_index(vectors, config.shrinkage) for vectors in pooled]
        return NeighbourModel(indexes)
    scales = compute_feature_scales(pooled, config)
    if config.scorer != "gmm":
        return MixtureModel(scales, None)
    vectors = torch.cat(pooled, dim=1) * scales
    return MixtureModel(scales, fit_gmm(vectors, config.components, config.shrinkage, seed))


def cross_validate(pooled: Pooled, folds: Tensor, config: ScoringConfig, seed: int) -> Tensor:
    """Return each clip's distances under a model fitted on the other folds, (clips, distances).

    folds is (clips,). Clips in fold -1 are scored, and are in no fit.
    """
    parts = []
    for fold in folds.unique():
        model = fit_model(select_rows(pooled, (folds != fold) & (folds >= 0)), config, seed)
        parts.append(model.compute_distances(select_rows(pooled, folds == fold)))
    return torch.cat(parts)[folds.argsort(stable=True).argsort()]  # back in the order of the clips


def estimate_drift(pooled: Pooled, ranks: Tensor, config: ScoringConfig, seed: int) -> Tensor:
    """Return how much larger later recordings' distances are expected to be, (distances,).

    ranks, (clips,), numbers the recordings in time order. If the sound drifts, its first and second
    half are further apart than its even and odd recordings are. The future is further still.
    """
    halves = cross_validate(pooled, ranks * 2 // (ranks.max() + 1), config, seed)
    interleaved = cross_validate(pooled, ranks % 2, config, seed)
    medians = interleaved.median(0).values
    drift = halves.median(0).values - medians
    is_significant = drift > 5 * interleaved.std(0) / len(ranks) ** 0.5  # about 3 standard errors
    allowance = torch.minimum(DRIFT_EXTRAPOLATION * drift, MAX_DRIFT * medians)
    return torch.where(is_significant, allowance, 0.0)


def compute_outlier_fence(scores: Tensor, multiple: float = 1.0) -> float:
    """Return Tukey's upper fence for (clips,) scores, widened where there are few."""
    low, high = scores.quantile(scores.new_tensor([0.25, 0.75])).tolist()
    return float(high + multiple * (2.5 + 20 / len(scores)) * (high - low + 1e-12))


def limit_outliers(scores: Tensor) -> Tensor:
    """Return (clips,) scores in descending order, with the few outliers among them clamped.

    An outlier counts towards the false-alarm rate, but its size must not widen the tail.
    Over a tenth of the scores, or MAX_OUTLIER_COUNT, are not outliers: they are a heavy tail.
    """
    scores = scores.sort(descending=True).values
    outlier_count = min(max(len(scores) // 10, 1), MAX_OUTLIER_COUNT)
    highest_inlier = float(scores[outlier_count])
    return scores.clamp(max=max(compute_outlier_fence(scores, 0.5), highest_inlier))


def widen_tail(scorer: Scorer) -> Scorer:
    """Raise the tail's scale to MIN_TAIL_SCALE. That of tens of clips can be lower by chance."""
    count, tail_start, _, excess = scorer.fit_tail()
    factor = max(MIN_TAIL_SCALE * count / excess, 1.0)
    excesses = (scorer.calibration_scores - tail_start).relu()
    return replace(scorer, calibration_scores=scorer.calibration_scores + (factor - 1) * excesses)


def compute_autocorrelation(scores: Tensor) -> float:
    """Return the rank correlation of consecutive scores, less its standard error, or 0."""
    ranks = scores.argsort().argsort() - (len(scores) - 1) / 2
    correlation = float((ranks[1:] * ranks[:-1]).sum() / ranks.square().sum())
    return max(correlation - float(len(scores) ** -0.5), 0.0)


def calibrate_scorer(scorer: Scorer, distances: Tensor) -> Scorer:
    """Return scorer with the scores of held-out normal (clips, distances), in time order."""
    scores = scorer.fuse(distances)
    return replace(
        scorer,
        calibration_scores=limit_outliers(scores),
        autocorrelation=compute_autocorrelation(scores),
    )


def fit_standardisation(
    distances: Tensor, model: NeighbourModel, config: ScoringConfig
) -> tuple[Tensor, Tensor]:
    """Return each pooling's baseline and deviation, from held-out (clips, poolings) distances."""
    # Only the upper side of each distribution matters. A prior regularises the estimate.
    medians = distances.median(0).values
    upper_squares = (distances - medians).relu().square().sum(0)
    prior_squares = 10 * (0.05 * medians + 1e-3) ** 2
    deviations = ((2 * upper_squares + prior_squares) / (len(distances) + 10)).sqrt()
    minima = [
        MIN_DEVIATIONS.get(name, 0.0) * index.whitening[0, 0] / index.radii.median()
        for name, index in zip(config.pooling, model.indexes, strict=True)
    ]
    deviations = deviations.maximum(torch.stack(minima))
    biases = torch.tensor([POOLING_BIASES.get(name, 0.0) for name in config.pooling])
    return medians - biases * deviations, deviations


def fit_scorer(
    pooled: Pooled,
    config: ScoringConfig,
    seed: int = 0,
    segments: Tensor | None = None,
    is_calibration_clip: Tensor | None = None,
) -> Scorer:
    """Fit a model on normal clips, and calibrate it on scores from cross-validation.

    Clips are in time order, and folds are contiguous, because consecutive clips sound alike.
    segments, (clips,), numbers their recordings, so that none is split between folds.
    is_calibration_clip, (clips,), selects those that set the threshold. By default all do.
    """
    if segments is None:
        segments = torch.arange(len(pooled[0]))
    unique_segments, ranks = segments.unique(return_inverse=True)
    distances = cross_validate(pooled, ranks * FOLD_COUNT // len(unique_segments), config, seed)
    if len(unique_segments) >= 2 * FOLD_COUNT:
        drift = estimate_drift(pooled, ranks, config, seed)
        if config.scorer == "knn":
            drift *= torch.tensor([name in DRIFTING_POOLINGS for name in config.pooling])
        distances += drift
    if is_calibration_clip is not None:
        distances = distances[is_calibration_clip]

    model = fit_model(pooled, config, seed)
    if isinstance(model, NeighbourModel):
        baselines, deviations = fit_standardisation(distances, model, config)
        return widen_tail(calibrate_scorer(Scorer(model, baselines, deviations), distances))
    return calibrate_scorer(Scorer(model, distances.new_zeros(1), distances.new_ones(1)), distances)
