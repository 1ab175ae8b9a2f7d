"""Measure a run after it is trained further: adapted to new sound, or with a second state."""

import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import signal

from detector import Detector
from evaluate import judge_clips
from experiments.peers import Rows
from experiments.perturbations import format_percentage, read_samples
from experiments.runs import evaluate_results
from experiments.streams import split_minutes
from pipeline.layouts import Clip, find_clips, group_by_machine
from pipeline.metrics import average_metrics
from train import train_detector

ADAPT_CLIP_COUNT = 12
ADAPT_DRAW_COUNT = 3
STATE_FRACTION = 0.03  # of the training sound
STATE_STRETCH_COUNT = 5
MIN_STATE_SECONDS = 600  # of training sound, so that each stretch lasts a few seconds


def evaluate_clips(detector: Detector, clips: Sequence[Clip]) -> dict[str, float]:
    """Return the metrics of labelled clips, in per cent."""
    return evaluate_results(detector, judge_clips(detector, clips))


def measure_adapting(detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Adapt each machine on a few normal test clips of the source domain. Evaluate the others."""
    clips = [clip for clip in clips if clip.domain != "target"]
    normal_clips = group_by_machine([clip for clip in clips if clip.label == 0])
    rng = np.random.default_rng(0)
    draws = []
    with TemporaryDirectory() as run:
        detector.save(run)
        for _ in range(ADAPT_DRAW_COUNT):
            paths = {
                name: [
                    group[i].path for i in sorted(rng.permutation(len(group))[:ADAPT_CLIP_COUNT])
                ]
                for name, group in normal_clips.items()
                if len(group) >= 2 * ADAPT_CLIP_COUNT
            }
            start_time = time.perf_counter()
            adapted = train_detector(paths, base=run, adapt=True)
            seconds = time.perf_counter() - start_time
            draws.append(evaluate_clips(adapted, clips) | {"seconds": seconds})

    yield ["%", "mean AUC", "false alarms", "detected", "seconds"]
    results = {"before": evaluate_clips(detector, clips), "after": average_metrics(draws)}
    for title, metrics in results.items():
        keys = ("auc", "false_alarms", "detected", "seconds")
        yield [title, *(f"{metrics[key]:.1f}" if key in metrics else "" for key in keys)]


def insert_state(samples: Any, size: int, rng: Generator) -> None:
    """Slow a random stretch of size samples to 80% of its speed, in place."""
    size = min(size, len(samples))
    stretch = samples[rng.integers(len(samples) - size + 1) :][:size]
    stretch[:] = signal.resample_poly(stretch, 5, 4)[:size] + 0.1 * stretch  # keeps the bandwidth


def measure_states(data: Path, detector: Detector, clips: Sequence[Clip]) -> Rows:
    """Train on data again, with a second speed in a few stretches of each machine's sound."""
    rng = np.random.default_rng(0)
    rate = read_samples(clips[0])[1]
    training_clips = [clip for clip in find_clips([data])[0] if clip.split == "train"]
    recordings = {}
    stretch_sizes = {}
    for name, group in group_by_machine(training_clips).items():
        parts = [read_samples(clip)[0] for clip in group]
        joined = np.concatenate(parts)
        if len(joined) >= MIN_STATE_SECONDS * rate:
            stretch_sizes[name] = round(STATE_FRACTION * len(joined) / STATE_STRETCH_COUNT)
            for section in np.array_split(joined, STATE_STRETCH_COUNT):
                insert_state(section, stretch_sizes[name], rng)
        recordings[name] = np.split(joined, np.cumsum([len(part) for part in parts[:-1]]))
    retrained = train_detector(recordings, rate=rate, seed=detector.settings.seed)

    yield [
        "% before, after",
        "flagged with the state: clips",
        "minutes",
        "false alarms",
        "detected",
    ]
    clips_by_machine = group_by_machine(clips)
    for name, size in stretch_sizes.items():
        group = clips_by_machine[name]
        normal_clips = [read_samples(clip)[0] for clip in group if clip.label == 0]
        minutes = split_minutes(np.concatenate(normal_clips), rate)
        for samples in normal_clips + minutes:
            insert_state(samples, size, rng)
        columns = []
        for candidate in (detector, retrained):
            flagged = [
                format_percentage([candidate.judge(x, rate, name).decision for x in recordings])
                for recordings in (normal_clips, minutes)
            ]
            metrics = evaluate_clips(candidate, group)
            rates = (f"{metrics[key]:.1f}" for key in ("false_alarms", "detected"))
            columns.append([*flagged, *rates])
        yield [name, *map(", ".join, zip(*columns, strict=True))]
