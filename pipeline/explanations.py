"""Explain an anomaly: by how much, when and at which frequencies it differs from normal."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from features import FeatureConfig, compute_band_centres
from pipeline.machines import Machine
from pipeline.observations import HIGH_BAND_START_HZ, HIGH_BAND_WIDTH_HZ, Observation
from pipeline.profiles import (
    MIN_STD_DB,
    SpectralProfile,
    compute_band_statistics,
    compute_moving_average,
    compute_transient_maps,
)

STATIONARY_WEIGHT = 0.25  # relative to a transient, because background noise changes slowly
EXPECTED_MAX_Z_SCORE = 2  # a normal clip holds some transient of this size
MAX_MEDIAN_FRAMES = 200  # a median is slow, and overlapping frames add little to it


class Departure(NamedTuple):
    """A clip's largest difference from normal."""

    kind: str  # "louder", "quieter", "less steady" or "steadier"
    db: float
    start: float  # seconds
    end: float
    hz: float  # where it is largest
    low_hz: float
    high_hz: float

    def __str__(self) -> str:
        frequency = f"at {self.low_hz:.0f} to {self.high_hz:.0f}"
        if self.high_hz < 1.15 * self.low_hz + 50:
            frequency = f"near {self.hz:.0f}"
        time = f"from {self.start:.1f} to {self.end:.1f}"
        if self.end - self.start < 0.2:
            time = f"at {self.start:.1f}"
        return f"{self.db:.1f} dB {self.kind} than usual {frequency} Hz, {time} s"


def find_max_subarray(values: Tensor) -> slice:
    """Return the contiguous range of values with the largest sum."""
    sums = F.pad(values.cumsum(0), (1, 0))
    minima, starts = sums[:-1].cummin(0)
    last = int((sums[1:] - minima).argmax())
    return slice(int(starts[last]), last + 1)


def find_peak_extent(values: Tensor, peak_index: int) -> slice:
    """Return the range around peak_index in which values are mostly above half of the peak."""
    excess = values - values[peak_index] / 2
    excess[peak_index] = 1e3  # so that the range includes it
    return find_max_subarray(excess)


def locate_transient(x: Tensor, band: int, transient_map: Tensor) -> tuple[slice, Tensor]:
    """Return the frames of band's peak in a map from compute_transient_maps, and each band's dB."""
    series = transient_map[band * len(transient_map) // len(x)]
    frames = find_peak_extent(series - series.median(), int(series.argmax()))
    stride = 1 + x.shape[1] // MAX_MEDIAN_FRAMES
    band_db = x[:, frames].mean(1) - x[:, ::stride].median(1).values
    if len(transient_map) < len(band_db):  # a wideband event
        band_db = compute_moving_average(band_db, len(band_db) // 16)
    return frames, band_db


def locate_increase(x: Tensor, band: int, band_db: Tensor) -> tuple[slice, Tensor]:
    """Return the frames that make band's mean higher by band_db[band], and each band's dB."""
    frames = find_max_subarray(x[band] - x[band].mean() + band_db[band] / 2)
    return frames, band_db + x[:, frames].mean(1) - x.mean(1)


@lru_cache(maxsize=64)  # tensors hash by identity
def compute_band_precision(summary_covariance: Tensor, band_count: int) -> Tensor:
    """Return the inverse covariance of the band means, (bands, bands)."""
    covariance = summary_covariance[:band_count, :band_count]
    precision: Tensor = (covariance + MIN_STD_DB**2 * torch.eye(band_count)).inverse()
    return precision.float()


def find_tonal_peaks(offset_db: Tensor, profile: SpectralProfile) -> Tensor:
    """Return the z-score of each band's offset, conditional on all other bands, (bands,)."""
    precision = compute_band_precision(profile.summary_covariance, len(offset_db))
    z_scores = precision @ (offset_db - offset_db.mean()) / precision.diagonal().sqrt()
    return z_scores * (z_scores * offset_db > 0)


def explain_spectrogram(
    x: Tensor, profile: SpectralProfile, config: FeatureConfig, start: float
) -> Departure:
    """Return the most unusual feature of x, (bands, frames), which begins at start seconds."""
    transient_maps = compute_transient_maps(x, config)
    offset_db = profile.compute_spectral_offset(x)
    excess = compute_band_statistics(x, transient_maps) - profile.statistics_mean
    z_scores = excess / profile.statistics_std
    # The rows of stationary_z are a band group's level, its deviation, and a single band's level.
    stationary_z = torch.cat([z_scores[:2], find_tonal_peaks(offset_db, profile)[None]])
    transient_z = z_scores[2:] - EXPECTED_MAX_Z_SCORE

    kind = "louder"
    if transient_z.max() >= STATIONARY_WEIGHT * stationary_z.abs().max():
        row, band = divmod(int(transient_z.argmax()), len(x))
        frames, band_db = locate_transient(x, band, transient_maps[row])
    else:
        row, band = divmod(int(stationary_z.abs().argmax()), len(x))
        frames = slice(0, x.shape[1])
        band_db = [compute_moving_average(offset_db, len(x) // 16), excess[1], offset_db][row]
        if stationary_z[row, band] <= 0:
            kind = "steadier" if row == 1 else "quieter"
            band_db = -band_db
        elif row == 1:
            kind = "less steady"
        else:
            frames, band_db = locate_increase(x, band, band_db)

    bands = find_peak_extent(band_db, band)
    peak_band = bands.start + int(band_db[bands].argmax())
    hz = compute_band_centres(config).tolist()
    return Departure(
        kind,
        abs(float(band_db[peak_band])),
        start + config.get_frame_time(frames.start),
        start + config.get_frame_time(frames.stop - 1),
        hz[peak_band],
        hz[bands.start],
        hz[bands.stop - 1],
    )


def explain_observation(
    observation: Observation, machine: Machine, config: FeatureConfig
) -> Departure:
    """Return a flagged window's largest difference from the machine's normal sound."""
    window = observation.window
    high_band_excess = machine.compute_high_band_excess(observation.high_bands_db)
    if high_band_excess.max() > 0:
        band = int(high_band_excess.argmax())
        excess_db = float(observation.high_bands_db[band] - machine.high_bands_db[band])
        low_hz = HIGH_BAND_START_HZ + band * HIGH_BAND_WIDTH_HZ
        high_hz = low_hz + HIGH_BAND_WIDTH_HZ
        hz = (low_hz + high_hz) / 2
        return Departure("louder", excess_db, window.start, window.end, hz, low_hz, high_hz)

    x = observation.spectrogram.cpu()
    departure = explain_spectrogram(x, machine.profile, config, window.start)
    gain_db = observation.level_db - machine.level_db
    if machine.compute_level_excess(observation.level_db) > 0 and gain_db > departure.db:
        hz_range = (config.low_hz, config.top_hz)
        return Departure("louder", gain_db, window.start, window.end, departure.hz, *hz_range)
    return departure
