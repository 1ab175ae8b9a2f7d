"""Measure a run on long recordings, as files and through the monitor."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from detector import Detector
from experiments import synth
from experiments.peers import Rows
from experiments.perturbations import format_percentage, read_samples
from features import SAMPLE_RATE
from monitor import Monitor, score_stream
from pipeline.decoding import AudioStream
from pipeline.devices import map_parallel
from pipeline.layouts import Clip
from pipeline.windows import slide_windows

TRIAL_COUNT = 5
TRIAL_SECONDS = 300


def monitor_samples(
    detector: Detector, name: str, parts: Iterable[Any], rate: int
) -> tuple[list[float], list[bool]]:
    """Monitor parts, joined end to end. Return each report's time and alarm state."""
    stream = AudioStream(rate, (part.astype(np.float32)[:, None] for part in parts))
    windows = slide_windows(stream, 0, max(detector.machines[name].scorers), 1)
    reports = list(score_stream(Monitor(detector, [name], 1), windows))
    return [report["time"] for report in reports], [report["alarm"] for report in reports]


def count_onsets(states: Sequence[bool]) -> int:
    """Return how often an alarm was raised."""
    return sum(new and not old for old, new in pairwise([False, *states]))


def split_minutes(samples: Any, rate: int) -> list[Any]:
    """Return a view of each whole minute of samples."""
    size = 60 * rate
    return [samples[start:][:size] for start in range(0, len(samples) - size + 1, size)]


def cut_trials(samples: Any, rate: int, seconds: int) -> list[Any]:
    """Return TRIAL_COUNT evenly spaced parts of samples, or none if they are too short."""
    spare_seconds = len(samples) // rate - seconds
    starts = {round(start) * rate for start in np.linspace(0, spare_seconds, TRIAL_COUNT)}
    return [samples[start:][: seconds * rate] for start in starts] if spare_seconds >= 0 else []


def measure_tone(detector: Detector, name: str, normal: Any, rate: int) -> list[str]:
    """Return the seconds to raise and to clear on 40 s of a tone, and the alarms on one bang."""
    samples = normal[: 120 * rate].copy()
    times = np.arange(40 * rate) / rate
    samples[30 * rate : 70 * rate] += samples.std() * 2**0.5 * np.sin(2 * np.pi * 2500 * times)
    alarm_times = [
        t for t, on in zip(*monitor_samples(detector, name, [samples], rate), strict=True) if on
    ]
    cells = [
        f"{alarm_times[0] - 30:.0f}, {alarm_times[-1] + 1 - 70:.0f}" if alarm_times else "none"
    ]
    samples = normal[: 60 * rate].copy()
    bang = np.random.default_rng(0).normal(0, 30 * samples.std(), rate // 10)
    samples[30 * rate :][: len(bang)] += bang
    return [*cells, str(count_onsets(monitor_samples(detector, name, [samples], rate)[1]))]


def measure_streams(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Join each machine's normal test clips end to end, and likewise its faulty ones."""
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.get_machine_name(), clip.label].append(clip)

    def measure_machine(name: str) -> list[str]:
        rate = read_samples(groups[name, 0][0])[1]
        normal, faulty = (
            np.concatenate([read_samples(clip)[0] for clip in groups[name, label]])
            for label in (0, 1)
        )
        if len(normal) < 120 * rate:
            return []
        row = [name]
        minutes = split_minutes(normal, rate)
        faulty_trials = cut_trials(faulty, rate, TRIAL_SECONDS)
        for trials in (minutes, cut_trials(normal, rate, TRIAL_SECONDS), faulty_trials):
            decisions = [bool(detector.judge(trial, rate, name).decision) for trial in trials]
            row.append(f"{sum(decisions)} of {len(decisions)}")
        states = [monitor_samples(detector, name, [trial], rate)[1] for trial in faulty_trials]
        remainders = [trial[trial.index(True) :] for trial in states if any(trial)]
        row.append(f"{len(remainders)} of {len(states)}")
        row.append(f"{100 * fmean(map(fmean, remainders)):.0f}" if remainders else "")
        onset_count = count_onsets(monitor_samples(detector, name, [normal], rate)[1])
        row.append(f"{onset_count} in {len(normal) / rate / 60:.0f} min")
        return row + measure_tone(detector, name, normal, rate)

    yield [
        *("machine", "normal 1 min flagged", "normal 5 min flagged", "faulty 5 min flagged"),
        *("alarm raised", "then on (%)", "alarms on normal", "tone: s to raise, clear", "bang"),
    ]
    names = sorted({name for name, _ in groups if (name, 0) in groups and (name, 1) in groups})
    yield from filter(None, map_parallel(measure_machine, names))


def measure_synthetic(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """For the demo's run: 100 minutes of fresh sound from each machine, and its faults."""

    def measure_machine(name: str) -> list[str]:
        machine_type, unit = name.split("/")
        rng = np.random.default_rng([1, *name.encode()])
        normal = [
            synth.generate_clip(machine_type, unit, rng).astype(np.float32) for _ in range(600)
        ]
        row = [name, str(count_onsets(monitor_samples(detector, name, normal, SAMPLE_RATE)[1]))]
        for clip_count in (6, 30):
            files = np.reshape(normal, (len(normal) // clip_count, -1))
            row.append(
                format_percentage([detector.judge(f, SAMPLE_RATE, name).decision for f in files])
            )
        delays = []
        locations = []
        for fault in synth.FAULTS[machine_type]:
            faulty = [synth.generate_clip(machine_type, unit, rng, fault) for _ in range(6)]
            times, states = monitor_samples(detector, name, normal[:2] + faulty, SAMPLE_RATE)
            delays.append(f"{times[states.index(True)] - 20:.0f}" if any(states) else "none")
            samples = np.concatenate(normal[:60])
            samples[312 * SAMPLE_RATE : 317 * SAMPLE_RATE] = faulty[0][: 5 * SAMPLE_RATE]
            departure = detector.judge(samples, SAMPLE_RATE, name).departure
            is_located = departure and departure.start >= 310 and departure.end <= 320
            locations.append("yes" if is_located else "no")
        return [*row, ", ".join(delays), ", ".join(locations)]

    yield [
        *("machine", "alarms in 100 normal min", "1 min files flagged (%)", "5 min files (%)"),
        *("s to alarm, each fault", "5 s of each fault found in 10 min"),
    ]
    yield from map_parallel(measure_machine, detector.machines)
