import librosa
import numpy as np
import pytest
import torch

from features import (
    SAMPLE_RATE,
    FeatureConfig,
    build_mel_filterbank,
    compensate_gain,
    compute_level_db,
    fit_normalisation,
    log_mel,
)
from presets import build_settings

FAST_CONFIG = build_settings().features
PAPER_CONFIG = build_settings(preset="paper").features


@pytest.mark.parametrize(
    "config", [FeatureConfig(), FAST_CONFIG, PAPER_CONFIG, FeatureConfig(512, 100, 32, 50, 900)]
)
def test_log_mel_matches_librosa(config):
    y = np.random.default_rng(0).normal(0, 0.1, (2, 30_011)).astype(np.float32)
    power = librosa.feature.melspectrogram(
        y=y,
        sr=SAMPLE_RATE,
        n_fft=config.fft,
        hop_length=config.hop,
        n_mels=config.bands,
        fmin=config.low_hz,
        fmax=config.top_hz,
        center=config.centred,
    )
    expected = librosa.power_to_db(power, top_db=None)
    np.testing.assert_allclose(log_mel(torch.from_numpy(y), config), expected, atol=2e-3)
    assert expected.shape[-1] == config.count_frames(30_011)


def test_log_mel_gives_each_papers_shape():
    silence = torch.zeros(10 * SAMPLE_RATE)
    assert log_mel(silence, PAPER_CONFIG).shape == (256, 256)
    assert log_mel(silence, build_settings("idccae", "paper").features).shape == (128, 313)
    assert log_mel(silence, FeatureConfig()).eq(-100).all()


def test_log_mel_ignores_dc_by_default():
    samples = 0.01 * torch.randn(SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    expected = log_mel(samples, FAST_CONFIG)
    torch.testing.assert_close(log_mel(samples + 0.1, FAST_CONFIG), expected, atol=0.02, rtol=0)


def test_build_mel_filterbank_has_no_empty_band():
    filterbank = build_mel_filterbank(PAPER_CONFIG, torch.device("cpu")).to_dense()
    assert filterbank.sum(1).min() > 0


def test_compensate_gain_is_limited():
    samples = torch.randn(SAMPLE_RATE)
    level_db = float(compute_level_db(log_mel(samples, FeatureConfig())))
    for factor, expected_db in ((1.5, 0), (4, 12.0412 - 6), (0.25, 6 - 12.0412)):
        compensated = compensate_gain(log_mel(factor * samples, FeatureConfig()), level_db, 6)
        assert float(compute_level_db(compensated)) - level_db == pytest.approx(
            expected_db, abs=1e-3
        )


def test_fit_normalisation_follows_each_rule():
    x = torch.randn(8, 500) * 7 - 30 + torch.arange(8)[:, None]
    scaled = {}
    for rule in ("range", "standard", "bands", "none"):
        offsets, divisor = fit_normalisation(x, rule)
        scaled[rule] = (x - offsets) / divisor
    assert [*map(float, scaled["range"].aminmax())] == pytest.approx([-1, 1], abs=1e-5)
    assert [*map(float, torch.std_mean(scaled["standard"]))] == pytest.approx([1, 0], abs=1e-5)
    assert scaled["bands"].mean(1).abs().max() < 1e-5
    assert scaled["none"].equal(x)
