"""Check a window's samples, and measure everything that later stages need from them."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from features import (
    SAMPLE_RATE,
    FeatureConfig,
    compute_level_db,
    compute_power_spectrum,
    log_mel,
)
from pipeline.decoding import Samples, check_sample_rate
from pipeline.errors import InputError
from pipeline.windows import Window

DROPOUT_BLOCK_SECONDS = 0.004
DROPOUT_RATIO = 1e-3  # of the median block's peak-to-peak amplitude
HIGH_BAND_START_HZ = 7000
HIGH_BAND_WIDTH_HZ = 1000
CUTOFF_DROP_DB = 15
MAX_FADE_SECONDS = 0.15
FADE_DB = 3  # below the quietest frame between the ends


class Observation(NamedTuple):
    """A usable window and its measurements."""

    window: Window
    spectrogram: Tensor  # (bands, frames), in dB, without the frames that a dropout touches
    seconds: float  # of sound in the spectrogram
    level_db: float
    high_bands_db: Tensor  # see measure_high_bands


def find_dropouts(window: Window) -> Tensor:
    """Return whether each block of DROPOUT_BLOCK_SECONDS is nearly constant, (blocks,)."""
    size = round(DROPOUT_BLOCK_SECONDS * window.rate)
    blocks = torch.from_numpy(window.samples).unfold(0, size, size)
    amplitudes = blocks.amax(1) - blocks.amin(1)
    if not amplitudes.max() < 1e6:
        raise InputError("not numbers: it holds NaN, infinite or extreme samples")
    return amplitudes <= DROPOUT_RATIO * amplitudes.median()


def find_intact_frames(window: Window, is_dropout: Tensor, config: FeatureConfig) -> Tensor:
    """Return whether each frame lies clear of every dropout, (frames,)."""
    block_seconds = round(DROPOUT_BLOCK_SECONDS * window.rate) / window.rate
    frame_count = config.count_frames(round(window.seconds * SAMPLE_RATE))
    centres = torch.arange(frame_count) * config.hop / SAMPLE_RATE + config.get_frame_time(0)
    reach = math.ceil(config.fft / 2 / SAMPLE_RATE / block_seconds) + 1
    is_near = F.max_pool1d(is_dropout[None].float(), 2 * reach + 1, 1, reach)[0] > 0
    return ~is_near[(centres / block_seconds).long().clamp(max=len(is_near) - 1)]


def trim_fades(spectrogram: Tensor, config: FeatureConfig) -> Tensor:
    """Drop the frames at either end that a codec's delay or an editor's fade made quieter."""
    edge_count = math.ceil(MAX_FADE_SECONDS * SAMPLE_RATE / config.hop)
    levels_db = spectrogram.mean(0)
    if len(levels_db) < 4 * edge_count:
        return spectrogram
    is_faded = levels_db < levels_db[edge_count:-edge_count].min() - FADE_DB
    if not is_faded.any():
        return spectrogram
    # The overlapping frames beside a faded one are also affected, by less.
    reach = config.fft // config.hop // 2
    is_affected = F.max_pool1d(is_faded[None].float(), 2 * reach + 1, 1, reach)[0] > 0
    return spectrogram[:, ~is_affected]


def resample_window(window: Window) -> Samples:
    """Return the samples at SAMPLE_RATE. A window is resampled alone, as a stream must be."""
    if window.rate == SAMPLE_RATE:
        return window.samples
    from scipy import signal  # slow to import, and often not needed

    resampled = signal.resample(window.samples, round(window.seconds * SAMPLE_RATE))
    return np.asarray(resampled, np.float32)


def measure_high_bands(window: Window) -> Tensor:
    """Return the strongest spectral line in each kHz from HIGH_BAND_START_HZ, (high bands,).

    Values are in dB relative to the total power below that. At SAMPLE_RATE there are none.
    """
    band_count = (window.rate // 2 - HIGH_BAND_START_HZ) // HIGH_BAND_WIDTH_HZ
    if window.rate <= SAMPLE_RATE:
        return torch.empty(0)
    bin_hz = 50
    size = window.rate // bin_hz
    frames = torch.from_numpy(window.samples).unfold(0, size, size) * torch.hann_window(size)
    power = compute_power_spectrum(frames).mean(0) + 1e-20
    first_bin = HIGH_BAND_START_HZ // bin_hz
    bins_per_band = HIGH_BAND_WIDTH_HZ // bin_hz
    peaks = power[first_bin:].unfold(0, bins_per_band, bins_per_band).amax(1)[:band_count]
    return 10 * (peaks / power[2:first_bin].sum()).log10()  # bins 0 and 1 hold DC


def find_cutoff_band(spectrum_db: Tensor) -> int | None:
    """Return the band of (bands,) from which a low-pass filter removed the sound, if any.

    A filter falls by CUTOFF_DROP_DB within about a tenth of an octave, and stays down. Sound
    that decays naturally with frequency is not so steep.
    """
    width = max(len(spectrum_db) // 32, 1)
    passband = spectrum_db.unfold(0, 2 * width + 1, 1).median(1).values  # ignores a tone
    stopband = spectrum_db.flip(0).cummax(0).values.flip(0)[3 * width :]
    drops = passband[: len(stopband)] - stopband
    drops[: len(spectrum_db) // 4] = 0
    candidates = (drops > CUTOFF_DROP_DB).nonzero()
    return int(candidates[0]) + 2 * width if len(candidates) else None


def observe_window(window: Window, config: FeatureConfig, device: torch.device) -> Observation:
    """Compute a window's log-Mel spectrogram. Raise InputError if its sound is unusable."""
    check_sample_rate(window.rate, config.top_hz)
    is_dropout = find_dropouts(window)
    if window.samples.std() < 1.5 * window.quantisation_step:
        raise InputError("silent: the microphone may be dead, muted or unplugged")

    spectrogram = log_mel(torch.from_numpy(resample_window(window)).to(device), config)
    seconds = window.seconds
    if is_dropout.any():
        is_intact = find_intact_frames(window, is_dropout, config)
        seconds *= float(is_intact.float().mean())
        if seconds < window.seconds / 2:
            raise InputError("silent in part: the signal drops out for over half of the window")
        spectrogram = spectrogram[:, is_intact.to(device)]
    spectrogram = trim_fades(spectrogram, config)
    level_db = float(compute_level_db(spectrogram))
    return Observation(window, spectrogram, seconds, level_db, measure_high_bands(window))
