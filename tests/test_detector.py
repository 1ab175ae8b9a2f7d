from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import signal
from support import FAN, RATE, generate_hum, requires_ffmpeg, transcode, write_audio

from detector import Detector
from experiments import synth
from features import log_mel
from pipeline.devices import CPU
from pipeline.errors import InputError
from pipeline.observations import observe_window
from pipeline.profiles import fit_profile
from pipeline.recorder_notes import has_echo
from pipeline.windows import Window
from train import train_detector

TIMES = np.arange(2 * RATE) / RATE


def judge_fan(detector, samples, rate=RATE):
    return detector.judge(samples, rate, FAN)


def test_judge_all_is_independent_of_order_and_batch(detector, data):
    paths = sorted(data.glob("*/test/*"))
    for path, verdict in zip(paths, detector.judge_all(paths[::-1])[::-1], strict=True):
        assert detector.judge(path).score == pytest.approx(verdict.score, rel=1e-4, abs=1e-4)


def test_compute_residual_is_the_input_minus_its_reconstruction(detector):
    machine = detector.machines[FAN]
    samples = torch.from_numpy(generate_hum(whine=0.03))
    x = detector.rescale(log_mel(samples, detector.settings.features)[None], machine)
    slot = torch.tensor([machine.slot])
    reconstruction = detector.networks[0].reconstruct(x, slot, detector.settings.sampler, 0)
    residual = detector.compute_residual(x, machine, detector.settings)
    torch.testing.assert_close(residual, x - reconstruction)


def test_pool_residuals_gives_the_same_decibels_under_every_rescaling():
    clips = [generate_hum(seed=seed) for seed in range(5)]
    samples = generate_hum(seed=9)
    samples[:12000] = generate_hum(seed=9, whine=0.2)[:12000]
    whistles = []
    for rule in ("bands", "range", "standard", "none"):
        changes = dict(rescale=rule, pooling=("mean", "whistle"), lengths=(2.0,))
        detector = train_detector({FAN: clips}, rate=RATE, model="spectrum", **changes)
        spectrogram = log_mel(torch.from_numpy(samples), detector.settings.features)
        whistles.append(
            float(detector.pool_residuals([spectrogram], detector.machines[FAN])[1].max())
        )
    assert whistles[0] > 5 and whistles == pytest.approx([whistles[0]] * 4, abs=1e-3)


def test_judge_scores_lossless_formats_and_arrays_alike(detector, tmp_path):
    pcm = (generate_hum(seed=300) * 2**15).astype(np.int16)
    x = pcm / 2**15
    subtypes = {"a.wav": "PCM_16", "anomaly.wav": "PCM_24", "c.wav": "PCM_32", "ü ü.wav": "FLOAT"}
    paths = [write_audio(tmp_path / name, x, subtype=subtype) for name, subtype in subtypes.items()]
    paths += [write_audio(tmp_path / name, x) for name in ("a.flac", "a.aiff")]
    paths.append(write_audio(tmp_path / "stereo.wav", np.stack([x, x], 1)))
    expected = judge_fan(detector, pcm).score
    for path in paths:
        assert detector.judge(path, machine=FAN).score == pytest.approx(expected, rel=1e-5)


@requires_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b.wav", ["-ar", "44100"]),
        ("b.wav", ["-c:a", "adpcm_ima_wav", "-ar", "48000"]),
        ("b.mkv", ["-c:a", "aac", "-b:a", "96k"]),
    ],
)
def test_judge_keeps_decisions_after_resampling_and_codec_padding(
    detector, tmp_path, name, options
):
    for whine in (0, 0.03):
        source = write_audio(tmp_path / "a.wav", generate_hum(seed=301, whine=whine))
        path = transcode(source, tmp_path / name, *options)
        assert detector.judge(path, machine=FAN).decision == bool(whine)


@pytest.mark.parametrize(
    "offset", [0.03, -0.3, 0.4 * np.exp(-TIMES / 0.06), -0.8 * np.exp(-TIMES / 0.2)]
)
def test_judge_ignores_dc_and_settling(detector, offset):
    samples = generate_hum(seed=300)
    expected = judge_fan(detector, samples).score
    assert judge_fan(detector, samples + offset).score == pytest.approx(expected, abs=0.3)


def test_judge_tolerates_3_db_flags_10_db_and_reports_the_level(detector):
    samples = generate_hum(seed=300)
    usual, quieter, louder = (judge_fan(detector, samples * 10 ** (db / 20)) for db in (0, -3, 10))
    assert quieter.score == pytest.approx(usual.score, abs=1e-3) and not quieter.decision
    assert louder.decision and louder.score > louder.threshold
    assert [quieter.level_db, louder.level_db] == pytest.approx([-3, 10], abs=0.3)
    assert louder.departure.db == pytest.approx(10, abs=0.3)


def test_judge_notes_the_recorder_only_where_it_explains_the_anomaly(detector):
    x = generate_hum(seed=303)
    faulty = generate_hum(seed=303, whine=0.03)
    assert "clipped" in judge_fan(detector, x.clip(-0.04, 0.04)).notes[0]
    assert "echo" in judge_fan(detector, x + 0.5 * np.roll(x, 48)).notes[0]
    assert "only its level" in judge_fan(detector, 3 * x).notes[0]
    assert not judge_fan(detector, faulty).notes
    assert not judge_fan(detector, 3 * faulty).notes


@pytest.mark.parametrize("seconds", [0.02, 0.06, 0.13, 0.5])
def test_judge_keeps_decisions_despite_a_dropout(detector, seconds):
    for whine in (0, 0.03):
        samples = generate_hum(seed=300, whine=whine)
        samples[9000 : 9000 + round(seconds * RATE)] = 0
        assert judge_fan(detector, samples).decision == bool(whine)


@pytest.mark.parametrize("seconds", [0.13, 0.4])
def test_judge_adds_no_false_alarm_for_a_dropout(seconds):
    clips = [generate_hum(seed=seed) for seed in range(200)]
    detector = train_detector({FAN: clips[:150]}, rate=RATE, model="spectrum", lengths=(1.0, 2.0))
    for samples in clips[150:]:
        was_flagged = judge_fan(detector, samples).decision
        samples[9000 : 9000 + round(seconds * RATE)] = 0
        assert was_flagged or not judge_fan(detector, samples).decision


def test_judge_accepts_digital_silence_at_either_end(detector):
    samples = np.pad(generate_hum(seconds=60, seed=304), (RATE * 7 // 10, RATE))
    assert judge_fan(detector, samples).decision is False


def test_judge_identifies_an_unnamed_clip_and_flags_a_foreign_one(detector):
    verdict = detector.judge(generate_hum(700, seed=304), RATE)
    assert (verdict.machine, verdict.inferred) == ("fan/id_02", True)
    assert detector.judge(generate_hum(2222), RATE).decision


def test_judge_separates_similar_machines_by_level(run):
    detector = Detector.load(run, "cpu")
    loud = detector.machines[FAN]
    detector.machines = {"loud": loud, "quiet": replace(loud, level_db=loud.level_db - 10)}
    assert detector.judge(generate_hum(), RATE).machine == "loud"
    assert detector.judge(0.3 * generate_hum(), RATE).machine == "quiet"


def test_judge_locates_a_tone_and_a_click(detector):
    samples = generate_hum(seed=305)
    samples[8000:20000] = generate_hum(seed=305, whine=0.05)[8000:20000]
    departure = judge_fan(detector, samples).departure
    assert (departure.start, departure.end) == pytest.approx((0.5, 1.25), abs=0.15)
    assert departure.hz == pytest.approx(3000, rel=0.03) and departure.kind == "louder"
    samples = generate_hum(seed=305)
    samples[24000:24160] += np.random.default_rng(0).normal(0, 0.5, 160)
    assert judge_fan(detector, samples).departure.start == pytest.approx(1.5, abs=0.1)


def test_judge_finds_a_brief_fault_in_a_long_recording(detector):
    samples = generate_hum(seconds=60, seed=306)
    normal = judge_fan(detector, samples)
    assert not normal.decision and normal.threshold > normal.window_threshold
    fault = slice(30 * RATE, 34 * RATE)
    samples[fault] = generate_hum(seconds=60, seed=306, whine=0.03)[fault]
    faulty = judge_fan(detector, samples)
    assert faulty.decision and 30 <= faulty.departure.start < 34
    assert any(start <= 30 and end >= 34 for start, end in faulty.intervals)


def test_judge_finds_a_brief_fault_that_its_window_dilutes():
    rng = np.random.default_rng(0)
    clips = [synth.generate_clip("valve", "id_00", rng) for _ in range(58)]
    detector = train_detector({"valve": clips[:40]}, rate=RATE, model="spectrum", lengths=(3, 10))
    samples = np.concatenate(clips[40:])
    assert not detector.judge(samples, RATE).decision
    faulty = synth.generate_clip("valve", "id_00", rng, "dull_click")
    samples[92 * RATE : 97 * RATE] = faulty[: 5 * RATE]
    verdict = detector.judge(samples, RATE)
    assert verdict.score > verdict.threshold > max(window.score for window in verdict.timeline)
    assert verdict.departure.start >= 90 and verdict.departure.end <= 100


def test_judge_accepts_a_normal_state_that_resembles_a_low_pass_filter():
    clips = [generate_hum(seed=seed) for seed in range(61)]
    for index in range(0, len(clips), 10):
        low_passed = signal.resample_poly(signal.resample_poly(clips[index], 1, 2), 2, 1)
        clips[index] = 0.95 * low_passed + 0.05 * clips[index]
    detector = train_detector({FAN: clips[:60]}, rate=RATE, model="spectrum", top_hz=7200.0)
    assert judge_fan(detector, clips[60]).decision is False


def test_has_echo_ignores_loud_tones(detector):
    noise = np.random.default_rng(0).normal(0, 0.02, 10 * RATE)
    times = np.arange(len(noise)) / RATE
    tones = sum(0.05 * np.sin(2 * np.pi * hz * times) for hz in (900, 2500, 5000))
    config = detector.settings.features
    profile = fit_profile(log_mel(torch.from_numpy(noise).float().view(5, -1), config), config)
    for gain in (0, 0.3):
        samples = (noise + gain * np.roll(noise, 48) + tones).astype(np.float32)
        observation = observe_window(Window(0, samples, RATE), config, CPU)
        assert has_echo(observation, profile, config) == bool(gain)


def test_judge_refuses_a_non_finite_score_in_a_later_window(detector, monkeypatch):
    monkeypatch.setattr(detector, "score_observations", lambda *_: [0.0, np.nan, 0.0])
    with pytest.raises(InputError, match="no finite score"):
        judge_fan(detector, generate_hum(seconds=6))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros(2 * RATE), "^silent"),
        (generate_hum() / 100, "^silent.*below normal"),
        (np.random.default_rng(0).normal(0, 0.004, 2 * RATE), "^stopped"),
        (np.pad(generate_hum(), (0, 6 * RATE)), "^silent"),
        (signal.resample_poly(generate_hum()[::2], 2, 1), "^bandwidth too low"),
        (generate_hum() * np.nan, "^not numbers"),
        (generate_hum(seconds=0.4), "^too short"),
        (np.empty(0), "^too short"),
        (np.stack([generate_hum(), generate_hum()]), "^unreadable"),
    ],
)
def test_judge_refuses_sound_that_is_neither_normal_nor_faulty(detector, samples, cause):
    with pytest.raises(ValueError, match=cause):
        judge_fan(detector, samples)


def test_judge_flags_a_high_tone_if_training_had_that_band(detector):
    def generate_wideband(seed, amplitude=0.0):
        samples = signal.resample(generate_hum(seed=seed), 96_000)
        samples += np.random.default_rng(seed).normal(0, 0.003, 96_000)
        return samples + amplitude * np.sin(2 * np.pi * 12_300 * np.arange(96_000) / 48_000)

    clips = [generate_wideband(seed) for seed in range(30)]
    wideband = train_detector({FAN: clips}, rate=48_000, model="spectrum", lengths=(2.0,))
    departure = judge_fan(wideband, generate_wideband(300, 0.2), 48_000).departure
    assert departure.low_hz <= 12_300 <= departure.high_hz
    assert not judge_fan(wideband, generate_wideband(300), 48_000).decision
    assert not judge_fan(wideband, generate_hum(seed=300)).decision
    notes = judge_fan(detector, generate_wideband(300, 0.2), 48_000).notes
    assert "above the analysed band" in notes[0]


def test_save_keeps_the_channel(run, tmp_path):
    stereo = np.stack([generate_hum(whine=0.05), generate_hum(seed=300)], 1)
    Detector.load(run, channel=1).save(tmp_path)
    assert not judge_fan(Detector.load(tmp_path), stereo).decision
    assert judge_fan(Detector.load(run), stereo).decision
