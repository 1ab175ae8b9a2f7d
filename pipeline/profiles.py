"""Statistics of a machine's normal spectrograms, in decibels. They need no network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from features import SAMPLE_RATE, FeatureConfig
from scoring import group_bands, pool_peak

MIN_STD_DB = 0.5  # no statistic is assumed to vary less than this


class SpectralProfile(NamedTuple):
    """Used to identify a machine by its sound, and to explain an anomaly."""

    summary_mean: Tensor = torch.empty(0)  # of compute_summary_vector, over normal clips
    summary_covariance: Tensor = torch.empty(0)
    statistics_mean: Tensor = torch.empty(0)  # of compute_band_statistics, over normal clips
    statistics_std: Tensor = torch.empty(0)

    def compute_spectral_offset(self, spectrogram: Tensor) -> Tensor:
        """Return each band's mean above its normal value, less the median of those, (bands,)."""
        offset_db = spectrogram.mean(1).cpu() - self.summary_mean[: len(spectrogram)].float()
        return offset_db - offset_db.median()

    def compute_drop_z_score(self, offset_db: Tensor, band: int) -> float:
        """Return how unusual it is that offset_db, (bands,), is lower from band on than below."""
        count = len(offset_db)
        is_below = (torch.arange(count) < band).double()
        weights = is_below / band - (1 - is_below) / (count - band)
        variance = weights @ self.summary_covariance[:count, :count] @ weights
        return float(weights @ offset_db.double() / (variance + MIN_STD_DB**2).sqrt())


def compute_summary_vector(spectrogram: Tensor) -> Tensor:
    """Return each band's mean and each band group's peak, relative to the overall mean."""
    return (torch.cat([spectrogram.mean(1), pool_peak(spectrogram)]) - spectrogram.mean()).double()


def compute_moving_average(x: Tensor, width: int) -> Tensor:
    """Average width adjacent values along the last axis, keeping the shape of x."""
    sums = F.pad(x[None], (width // 2 + 1, (width - 1) // 2), "reflect")[0].cumsum(-1)
    return (sums[..., width:] - sums[..., :-width]) / width


def compute_transient_maps(spectrogram: Tensor, config: FeatureConfig) -> list[Tensor]:
    """Return the excess over each band's mean, smoothed to match a tone, a click and a burst."""
    contrast = spectrogram - spectrogram.mean(1, keepdim=True)
    quarter_second = max(SAMPLE_RATE // 4 // config.hop, 1)
    wideband = compute_moving_average(group_bands(contrast).T, 5).T
    return [
        compute_moving_average(contrast, quarter_second),  # (bands, frames)
        compute_moving_average(wideband, 2),  # (band groups, frames)
        compute_moving_average(wideband, quarter_second),
    ]


def compute_band_statistics(spectrogram: Tensor, transient_maps: list[Tensor]) -> Tensor:
    """Return each band's level, deviation, and largest tone, click and burst, (5, bands)."""
    groups = group_bands(spectrogram)
    rows = [groups.mean(1) - spectrogram.mean(1).median(), groups.std(1)]
    rows += [transient_map.amax(1) for transient_map in transient_maps]
    return torch.stack([row.repeat_interleave(len(spectrogram) // len(row)) for row in rows])


def fit_profile(spectrograms: Sequence[Tensor], config: FeatureConfig) -> SpectralProfile:
    """Summarise normal spectrograms, each (bands, frames)."""
    summaries = torch.stack([compute_summary_vector(x) for x in spectrograms])
    statistics = torch.stack(
        [compute_band_statistics(x, compute_transient_maps(x, config)) for x in spectrograms]
    )
    min_std = MIN_STD_DB * torch.tensor([1, 0.25, 1, 1, 1])[:, None]  # a deviation varies less
    return SpectralProfile(
        summaries.mean(0), summaries.T.cov(), statistics.mean(0), statistics.std(0) + min_std
    )
