"""Evidence that the recorder, and not the machine, is why a window was flagged."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from features import SAMPLE_RATE, FeatureConfig, build_mel_filterbank
from pipeline.devices import CPU
from pipeline.observations import Observation
from pipeline.profiles import SpectralProfile, compute_moving_average
from pipeline.windows import Window

ECHO_DELAYS = torch.arange(8, 320, 0.25) / SAMPLE_RATE  # 0.5 to 20 ms
MIN_ECHO_CORRELATION = 0.5
RIPPLE_LIMIT_QUANTILE = 0.8  # an echo is in every band, and background tones are in a few


def is_clipped(window: Window) -> bool:
    """Return whether over a thousandth of the samples lie at the peak magnitude."""
    magnitudes = np.abs(window.samples)
    return bool(np.count_nonzero(magnitudes >= 0.999 * magnitudes.max()) > 1e-3 * len(magnitudes))


def compute_ripple(spectra: Tensor) -> Tensor:
    """Return (..., bands) without its smooth trend."""
    return spectra - compute_moving_average(spectra, spectra.shape[-1] // 4)


@cache
def build_echo_templates(config: FeatureConfig) -> Tensor:
    """Return the ripple that each of ECHO_DELAYS leaves in the Mel bands, (delays, bands)."""
    filterbank = build_mel_filterbank(config, CPU).to_dense()
    hz = torch.linspace(0, SAMPLE_RATE / 2, filterbank.shape[1])
    comb_filters = torch.cos(2 * torch.pi * ECHO_DELAYS[:, None] * hz)
    return F.normalize(compute_ripple(comb_filters @ filterbank.T / (filterbank.sum(1) + 1e-12)))


def has_echo(observation: Observation, profile: SpectralProfile, config: FeatureConfig) -> bool:
    """Return whether the spectrum differs from normal mainly by one echo's comb filter."""
    offset_db = profile.compute_spectral_offset(observation.spectrogram)
    ripple = compute_ripple(offset_db)
    limit = ripple.abs().quantile(RIPPLE_LIMIT_QUANTILE)
    correlations = build_echo_templates(config) @ F.normalize(ripple.clamp(-limit, limit), dim=0)
    return bool(correlations.abs().max() > MIN_ECHO_CORRELATION)
