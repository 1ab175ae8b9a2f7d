"""Choose the scoring settings with one data set left out at a time, and evaluate them on it.

The networks are those of experiments.accuracy. Residuals are pooled once for each level, so that
a candidate costs only its scorers. No training clip is excluded, and no limit on level applies.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from detector import Detector
from experiments import accuracy, runs
from pipeline import layouts, training_data
from pipeline.console import ArgumentParser, run_command
from pipeline.layouts import Clip
from pipeline.metrics import Trial
from pipeline.reports import format_table
from pipeline.training_data import Segment, TrainingSource, load_source
from presets import build_settings, replace_settings
from scoring import Pooled, ScoringConfig, fit_scorer
from train import create_crop_pooler


class Candidate(NamedTuple):
    """The settings that are varied."""

    level: int
    shrinkage: float
    dropped_pooling: str = ""

    def __str__(self) -> str:
        dropped = f", no {self.dropped_pooling}" if self.dropped_pooling else ""
        return f"level {self.level}, shrinkage {self.shrinkage}{dropped}"


type AucsBySet = Mapping[str, Mapping[Candidate, float]]

SETTINGS = build_settings()
DEFAULT = Candidate(SETTINGS.sampler.level, SETTINGS.scoring.shrinkage)
LEVELS = sorted({DEFAULT.level, 40})
SHRINKAGES = sorted({DEFAULT.shrinkage, 0.1, 0.7})


def score_candidate(
    candidate: Candidate, training: Pooled, test: Pooled, config: ScoringConfig
) -> tuple[list[float], float]:
    """Fit candidate's scorer on training. Return the scores of test, and the threshold."""
    indices = [i for i, name in enumerate(config.pooling) if name != candidate.dropped_pooling]
    names = tuple(config.pooling[index] for index in indices)
    config = replace(config, shrinkage=candidate.shrinkage, pooling=names)
    scorer = fit_scorer([training[index] for index in indices], config)
    scores = scorer.score([test[index] for index in indices]).tolist()
    return scores, scorer.threshold(config.false_alarm_rate)


def iterate_trials(
    detector: Detector, name: str, training_segments: Sequence[Segment], clips: Sequence[Clip]
) -> Iterator[tuple[Candidate, Trial]]:
    """Yield the result of each of one machine's test clips under each candidate."""
    settings = detector.settings
    machine = detector.machines[name]
    test_segments = [
        load_source(TrainingSource(clip.path, ""), settings, check_channel=False).segments[0]
        for clip in clips
    ]
    for level in LEVELS:
        variant = copy(detector)
        variant.settings = replace_settings(settings, {"level": level})
        pool_crops = create_crop_pooler(variant, machine)
        (training,) = pool_crops(training_segments, [max(machine.scorers)], 1)
        (test,) = pool_crops(test_segments, [max(machine.scorers)], 1)
        test_clips = [clips[index] for index in test.segment_indices.tolist()]
        for shrinkage, dropped in product(SHRINKAGES, ("", *settings.scoring.pooling)):
            candidate = Candidate(level, shrinkage, dropped)
            scores, threshold = score_candidate(
                candidate, training.pooled, test.pooled, settings.scoring
            )
            for clip, score in zip(test_clips, scores, strict=True):
                result = (clip.label or 0, score, score > threshold)
                yield candidate, Trial(name, clip.year, clip.domain, *result)


def evaluate_candidates(run: Path, data: Path) -> dict[Candidate, float]:
    """Return each candidate's mean AUC on data's test clips, with run's network."""
    detector = Detector.load(run)
    sources = training_data.find_sources(data, None, detector.machines)
    segments_by_machine, _ = training_data.load_segments(
        sources, detector.settings, check_channel=False, min_counts={}
    )
    clips, _ = layouts.find_clips([data], test_only=True)
    labelled_clips = [clip for clip in clips if clip.label is not None]
    trials = defaultdict(list)
    for name, group in layouts.group_by_machine(labelled_clips).items():
        for candidate, trial in iterate_trials(detector, name, segments_by_machine[name], group):
            trials[candidate].append(trial)
    return {key: runs.compute_percentages(value)["auc"] for key, value in trials.items()}


def select_candidate(aucs: AucsBySet, left_out: str) -> Candidate:
    """Return the candidate with the highest mean AUC on every set but left_out."""
    others = [by_candidate for name, by_candidate in aucs.items() if name != left_out]
    return max(others[0], key=lambda candidate: fmean(other[candidate] for other in others))


def format_tables(aucs: AucsBySet) -> str:
    """Return the left-out AUCs, and the AUCs with one of the default's settings changed."""
    left_out_rows = [["left out", "chosen on the others", "its AUC", "the default's AUC"]]
    for name, by_candidate in aucs.items():
        chosen = select_candidate(aucs, name)
        cells = (f"{by_candidate[candidate]:.1f}" for candidate in (chosen, DEFAULT))
        left_out_rows.append([name, str(chosen), *cells])
    ablation_rows = [["AUC", *aucs, "mean"]]
    for candidate in next(iter(aucs.values())):
        if sum(value != default for value, default in zip(candidate, DEFAULT, strict=True)) <= 1:
            values = [by_candidate[candidate] for by_candidate in aucs.values()]
            ablation_rows.append([str(candidate), *(f"{v:.1f}" for v in (*values, fmean(values)))])
    return f"{format_table(left_out_rows)}\n\n{format_table(ablation_rows)}"


def main(argv: Sequence[str] | None = None) -> int:
    """Print the tables, and return the exit status."""
    parser = ArgumentParser(__doc__)
    parser.add_argument("sets", metavar="DATA", nargs="+", type=Path, help="two or more")
    parser.add_argument("--out", type=Path, default=accuracy.OUTPUT_DIRECTORY)
    args = parser.parse_args(argv)
    if len({data.resolve().name for data in args.sets}) < max(len(args.sets), 2):
        parser.error("give two or more data sets, with different names")
    aucs = {}
    for data in args.sets:
        data_digest = runs.compute_data_digest([data])
        (run,) = accuracy.run_seeds(data, data_digest, "udasd", 1, [], args.out)
        aucs[data.resolve().name] = evaluate_candidates(run, data)
    print(f"{runs.describe_environment()}; seed 0\n\n{format_tables(aucs)}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
