"""Measure a run on single clips that are changed as real use changes them."""

import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile

from detector import Detector
from evaluate import compute_metrics
from experiments.peers import Rows
from features import compute_band_centres
from pipeline.decoding import ArraySource
from pipeline.devices import map_parallel
from pipeline.layouts import Clip
from pipeline.metrics import get_machine_type
from pipeline.reports import Result, select_trials
from pipeline.verdicts import Verdict

type Transform = Callable[[Any, int], Any]  # takes samples and their rate

RECORDER_NOTES = ("clipped", "only its level", "coloured")


def format_percentage(values: Sequence[object]) -> str:
    """Return the share of values that are true, in per cent."""
    return f"{100 * fmean(map(bool, values)):.1f}" if values else ""


def read_samples(clip: Clip) -> tuple[Any, int]:
    """Return a clip's first channel and its rate."""
    samples, rate = soundfile.read(clip.path, dtype="float32", always_2d=True)
    return samples[:, 0].copy(), rate


def judge_transformed(detector: Detector, transform: Transform, clip: Clip) -> Verdict:
    """Judge a clip after transform."""
    samples, rate = read_samples(clip)
    source = ArraySource(transform(samples, rate), rate)
    return detector.judge_all([source], clip.get_machine_name())[0]


def judge_transcoded(detector: Detector, extension: str, rate: int, clip: Clip) -> Verdict:
    """Judge a clip's first channel after ffmpeg has converted it."""
    with TemporaryDirectory() as directory:
        path = Path(directory, f"clip.{extension}")
        options = ["-af", "pan=mono|c0=c0", "-ar", str(rate), str(path)]
        subprocess.run(["ffmpeg", "-v", "error", "-i", f"file:{clip.path}", *options], check=True)
        return detector.judge_all([path], clip.get_machine_name())[0]


def apply_gain(gain_db: float, samples: Any, rate: int) -> Any:
    """Return samples with their level changed."""
    return samples * 10 ** (gain_db / 20)


def insert_dropout(seconds: float, samples: Any, rate: int) -> Any:
    """Return samples with zeros from a third of their length."""
    start = len(samples) // 3
    samples[start : start + round(seconds * rate)] = 0
    return samples


def has_recorder_note(verdict: Verdict) -> bool:
    """Return whether a verdict points to the recorder."""
    return any(note.startswith(RECORDER_NOTES) for note in verdict.notes)


def compare_judgements(
    detector: Detector, clips: Sequence[Clip], judges: dict[str, Callable[[Clip], Verdict]]
) -> Rows:
    """Yield a row for the unchanged clips, and one for each way of judging changed ones."""
    yield [
        *("change (%)", "same decision", "not judged", "mean AUC", "false alarms", "detected"),
        *("recorder note: false alarms", "detections"),
    ]
    originals: list[Verdict] = []
    unchanged = partial(judge_transformed, detector, lambda samples, rate: samples)
    for name, judge in ({"none": unchanged} | judges).items():
        verdicts = list(map_parallel(judge, clips))
        originals = originals or verdicts
        results = list(map(Result, clips, verdicts))
        trials = select_trials(results, detector.machines.values())
        metrics = compute_metrics(list(trials.values()))  # empty if too few clips are judged
        pairs = zip(originals, verdicts, strict=True)
        row = [name, format_percentage([old.decision == new.decision for old, new in pairs])]
        row.append(format_percentage([verdict.status != "ok" for verdict in verdicts]))
        for key in ("auc", "false_alarms", "detected"):
            row.append(f"{100 * metrics['overall'][key]:.1f}" if metrics else "")
        for label in (0, 1):
            flagged = [v for clip, v in results if v.decision and clip.label == label]
            row.append(format_percentage([has_recorder_note(verdict) for verdict in flagged]))
        yield row


def measure_codecs(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Convert the clips to other rates and formats."""
    formats = [("wav", 44100), ("flac", 48000), ("mp3", 44100), ("ogg", 44100), ("m4a", 44100)]
    judges: dict[str, Callable[[Clip], Verdict]] = {
        f"{extension.upper()}, {rate} Hz": partial(judge_transcoded, detector, extension, rate)
        for extension, rate in formats
    }
    return compare_judgements(detector, clips, judges)


def measure_changes(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Change the clips' gain and length, and add DC, clipping, an echo or a dropout."""
    transforms: dict[str, Transform] = {
        f"{gain_db:+} dB": partial(apply_gain, gain_db) for gain_db in (-15, -3, 3, 10)
    }
    transforms |= {
        "DC offset of 0.03": lambda x, rate: x + 0.03,
        "clipped at its RMS level": lambda x, rate: x.clip(-x.std(), x.std()),
        "echo of 0.3 after 3 ms": lambda x, rate: x + 0.3 * np.roll(x, 3 * rate // 1000),
        "cut to 3 s": lambda x, rate: x[-3 * rate :],
        "cut to 1 s": lambda x, rate: x[-rate:],
    }
    for milliseconds in (20, 130, 400, 500):
        transforms[f"dropout of {milliseconds} ms"] = partial(insert_dropout, milliseconds / 1000)
    judges: dict[str, Callable[[Clip], Verdict]] = {
        name: partial(judge_transformed, detector, transform)
        for name, transform in transforms.items()
    }
    return compare_judgements(detector, clips, judges)


def measure_naming(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Identify the machines of normal clips by their sound alone."""
    normal_clips = [clip for clip in clips if clip.label == 0]
    yield ["unnamed normal clips", "right type (%)", "right unit (%)"]
    for gain_db in (0, -6, 6):
        names = []
        for clip in normal_clips:
            samples, rate = read_samples(clip)
            source = ArraySource(apply_gain(gain_db, samples, rate), rate)
            names.append((clip.get_machine_name(), detector.judge_all([source])[0].machine))
        same_types = [get_machine_type(true) == get_machine_type(found) for true, found in names]
        same_units = [true == found for true, found in names]
        yield [f"{gain_db:+} dB", format_percentage(same_types), format_percentage(same_units)]


def measure_locating(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Add tones of 200 to 7000 Hz and clicks to normal clips, at multiples of their RMS level."""
    band_hz = compute_band_centres(detector.settings.features).numpy()
    rng = np.random.default_rng(0)

    def run_trial(clip: Clip, seconds: float, level: float) -> tuple[bool, bool | None]:
        samples, rate = read_samples(clip)
        hz = rng.uniform(200, 7000)
        times = np.arange(min(round(seconds * rate), len(samples))) / rate
        is_click = seconds < 0.1
        added = rng.normal(size=len(times)) if is_click else 2**0.5 * np.sin(2 * np.pi * hz * times)
        start = int(rng.integers(len(samples) - len(times) + 1))
        samples[start : start + len(times)] += level * samples.std() * added
        verdict = detector.judge_all([ArraySource(samples, rate)], clip.get_machine_name())[0]
        if not (departure := verdict.departure):
            return False, None
        time_errors = (departure.start - start / rate, departure.end - (start + len(times)) / rate)
        band_error = np.abs(band_hz - departure.hz).argmin() - np.abs(band_hz - hz).argmin()
        return True, max(map(abs, time_errors)) <= 0.5 and (is_click or bool(abs(band_error) <= 2))

    yield ["seconds", "level", "flagged (%)", "of those, located within 0.5 s and two bands (%)"]
    for seconds, level in ((10, 1), (10, 1 / 3), (2, 1), (2, 1 / 3), (0.01, 30), (0.01, 10)):
        outcomes = [run_trial(clip, seconds, level) for clip in clips if clip.label == 0]
        flagged = format_percentage([is_flagged for is_flagged, _ in outcomes])
        located = format_percentage(
            [is_located for is_flagged, is_located in outcomes if is_flagged]
        )
        yield [f"{seconds:g}", f"{level:.2g}", flagged, located]
