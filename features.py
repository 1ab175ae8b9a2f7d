"""Convert samples to log-Mel spectrograms: framing, window, Mel filter bank and normalisation.

This file stands alone. Its results agree with librosa's defaults.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE_RATE = 16_000  # every recording is resampled to this rate
POWER_FLOOR = 1e-10  # -100 dB, so that the logarithm is finite
RESCALE_RULES = ("range", "standard", "bands", "none")
UNIT_DB = 16.0  # decibels per unit of the network's input, under the rule "bands"

# Slaney's Mel scale is linear up to this point, and logarithmic above it.
BREAK_HZ = 1000.0
BREAK_MEL = 15.0
LOG_HZ_PER_MEL = math.log(6.4) / 27


@dataclass(frozen=True)
class FeatureConfig:
    """The parameters of the log-Mel spectrogram."""

    fft: int = 1024  # samples per frame
    hop: int = 512  # samples from one frame to the next
    bands: int = 128
    low_hz: float = 0.0  # above one FFT bin, a DC offset reaches no band
    top_hz: float = SAMPLE_RATE / 2
    centred: bool = True  # pad with zeros, so that frame k is centred on sample k * hop

    def count_frames(self, sample_count: int) -> int:
        """Return the number of frames in sample_count samples."""
        padding = self.fft if self.centred else 0
        return 1 + (sample_count + padding - self.fft) // self.hop

    def get_frame_time(self, frame_index: float) -> float:
        """Return the time of a frame's centre, in seconds."""
        offset = 0 if self.centred else self.fft / 2
        return (frame_index * self.hop + offset) / SAMPLE_RATE


def convert_hz_to_mel(hz: float) -> float:
    """Return a frequency on Slaney's Mel scale."""
    if hz < BREAK_HZ:
        return hz / BREAK_HZ * BREAK_MEL
    return BREAK_MEL + math.log(hz / BREAK_HZ) / LOG_HZ_PER_MEL


def compute_band_edges(config: FeatureConfig) -> Tensor:
    """Return (bands + 2,) frequencies in Hz, evenly spaced in Mel. Band b spans b to b + 2."""
    low_mel = convert_hz_to_mel(config.low_hz)
    top_mel = convert_hz_to_mel(config.top_hz)
    mel = torch.linspace(low_mel, top_mel, config.bands + 2, dtype=torch.float64)
    linear = mel / BREAK_MEL
    logarithmic = torch.exp(LOG_HZ_PER_MEL * (mel - BREAK_MEL))
    return BREAK_HZ * torch.where(mel < BREAK_MEL, linear, logarithmic)


def compute_band_centres(config: FeatureConfig) -> Tensor:
    """Return the frequency in Hz at which each band peaks, (bands,)."""
    return compute_band_edges(config)[1:-1]


@cache
def build_mel_filterbank(config: FeatureConfig, device: torch.device) -> Tensor:
    """Return triangular filters of equal area, (bands, fft / 2 + 1), as a sparse matrix."""
    hz = torch.linspace(0, SAMPLE_RATE / 2, config.fft // 2 + 1, dtype=torch.float64)
    edges = compute_band_edges(config)[:, None]
    low = edges[:-2]
    centre = edges[1:-1]
    high = edges[2:]
    rising = (hz - low) / (centre - low)
    falling = (high - hz) / (high - centre)
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return (triangles * 2 / (high - low)).float().to(device).to_sparse()


def split_frames(samples: Tensor, config: FeatureConfig) -> Tensor:
    """Cut (..., samples) into overlapping frames, (..., frames, fft), under a periodic Hann."""
    if config.centred:
        samples = F.pad(samples, (config.fft // 2, config.fft // 2))
    hann = torch.hann_window(config.fft, device=samples.device)
    return samples.unfold(-1, config.fft, config.hop) * hann


def compute_power_spectrum(frames: Tensor) -> Tensor:
    """Return the squared magnitude of each frame's FFT (the STFT), (..., frames, fft / 2 + 1)."""
    squares = torch.view_as_real(torch.fft.rfft(frames)).square_()
    return squares[..., 0] + squares[..., 1]  # the real and the imaginary part


def log_mel(samples: Tensor, config: FeatureConfig) -> Tensor:
    """Return the power in each Mel band, in decibels: (..., samples) to (..., bands, frames)."""
    if samples.ndim > 1:  # one clip at a time fits in the processor's cache
        return torch.stack([log_mel(clip, config) for clip in samples])
    power = compute_power_spectrum(split_frames(samples, config))
    mel = build_mel_filterbank(config, samples.device) @ power.mT
    return mel.clamp_(min=POWER_FLOOR).log10_().mul_(10)


def compute_level_db(spectrogram: Tensor) -> Tensor:
    """Return the mean power of (..., bands, frames), in decibels, (..., 1, 1)."""
    power = (spectrogram * (math.log(10) / 10)).exp_()
    return 10 * power.mean((-2, -1), keepdim=True).log10()


def compensate_gain(spectrogram: Tensor, level_db: float, max_gain_db: float) -> Tensor:
    """Shift (..., bands, frames) towards level_db, by at most max_gain_db."""
    gain_db = compute_level_db(spectrogram) - level_db
    return spectrogram - gain_db.clamp(-max_gain_db, max_gain_db)


def fit_normalisation(spectrogram: Tensor, rule: str) -> tuple[Tensor, float]:
    """Return the offset, (bands, 1), and the divisor that rescale normal (bands, frames)."""
    match rule:
        case "range":  # UD-ASD: onto [-1, 1]
            low, high = spectrogram.aminmax()
            offset = (high + low) / 2
            divisor = float(high - low) / 2
        case "standard":  # the autoencoders: mean 0 and standard deviation 1
            offset = spectrogram.mean()
            divisor = float(spectrogram.std())
        case "bands":  # ours: each band has mean 0, and all bands share one unit
            offset = spectrogram.mean(1, keepdim=True)
            divisor = UNIT_DB
        case _:  # the challenge's baseline: plain decibels
            offset = torch.tensor(0.0)
            divisor = 1.0
    return offset.expand(len(spectrogram), 1).clone(), divisor


if __name__ == "__main__":
    tone = torch.sin(2 * math.pi * 440 * torch.arange(SAMPLE_RATE) / SAMPLE_RATE)
    peak_band = int(log_mel(tone, FeatureConfig()).mean(-1).argmax())
    peak_hz = compute_band_centres(FeatureConfig())[peak_band]
    print(f"a 440 Hz tone peaks in band {peak_band}, at {peak_hz:.0f} Hz")
