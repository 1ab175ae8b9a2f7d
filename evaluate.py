"""Judge recordings with a trained run: python evaluate.py RUN PATH... [--out DIR]

For labelled clips this is the paper's evaluation (Section 3.1): AUC and pAUC for each machine.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detector import Detector
from pipeline import layouts, plots, reports
from pipeline.console import ArgumentParser, Progress, escape_controls, log_message, run_command
from pipeline.devices import map_parallel
from pipeline.files import OutputDirectory
from pipeline.layouts import Clip
from pipeline.metrics import Trial, summarise_trials
from pipeline.reports import Result


def compute_roc(
    labels: ArrayLike, scores: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the ROC curve: the false- and true-positive rates as the threshold falls.

    labels are 0 for normal and 1 for anomalous. Tied scores pass the threshold together.
    """
    is_anomalous = np.asarray(labels)
    _, ranks = np.unique(-np.asarray(scores), return_inverse=True)
    false_positives = np.append(0, np.bincount(ranks, 1 - is_anomalous).cumsum())
    true_positives = np.append(0, np.bincount(ranks, is_anomalous).cumsum())
    return false_positives / false_positives[-1], true_positives / true_positives[-1]


def compute_auc(labels: ArrayLike, scores: ArrayLike, max_fpr: float = 1.0) -> float:
    """Return the area under the ROC curve (AUC), or the partial AUC (pAUC) up to max_fpr.

    The area is standardised as McClish (1989) does, so that chance is 0.5 for any max_fpr.
    """
    fpr, tpr = compute_roc(labels, scores)
    stop = int(np.searchsorted(fpr, max_fpr))  # the first point at or beyond max_fpr
    final_tpr = np.interp(max_fpr, fpr[stop - 1 : stop + 1], tpr[stop - 1 : stop + 1])
    area = np.trapezoid(np.append(tpr[:stop], final_tpr), np.append(fpr[:stop], max_fpr))
    chance_area = max_fpr**2 / 2
    return float(0.5 * (1 + (area - chance_area) / (max_fpr - chance_area)))


def compute_metrics(trials: Sequence[Trial]) -> dict[str, Any]:
    """Return the AUC and pAUC of each machine and type, and their harmonic means (Hmean)."""
    return summarise_trials(trials, compute_auc)


def judge_clips(
    detector: Detector, clips: Sequence[Clip], machine: str | None = None
) -> Iterator[Result]:
    """Yield each clip with its verdict, in order. One clip gets all cores; many get one each."""
    judge_chunk = partial(detector.judge_all, machine=machine)
    chunk_size = min(detector.batch_size, 1 + len(clips) // 16)
    chunks = batched((clip.path for clip in clips), chunk_size)
    if len(clips) > 1:
        verdicts = chain.from_iterable(map_parallel(judge_chunk, chunks, detector.device))
    else:
        verdicts = chain.from_iterable(map(judge_chunk, chunks))
    return map(Result, clips, verdicts)


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = ArgumentParser("Judge recordings with a trained run.")
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the directory that train.py wrote")
    add("paths", metavar="PATH", nargs="+", type=Path, help="files or directories to judge")
    add("--out", metavar="DIR", type=Path, help="for scores.csv; default: RUN/evaluation")
    add("--machine", metavar="NAME", help="default: from the path, or else from the sound")
    add("--pictures", metavar="N", type=int, help="draw up to N; default: 10 if --out is given")
    add("--channel", metavar="N", type=int, help="default: the one that the run was trained on")
    add("--device", metavar="D", help="default: cuda if available, else cpu")
    args = parser.parse_args(argv)
    if args.pictures is None:
        args.pictures = 10 if args.out else 0
    args.has_explicit_out = args.out is not None
    args.out = args.out or (args.run.parent if args.run.is_file() else args.run) / "evaluation"
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run evaluate.py, and return its exit status."""
    args = parse_args(argv)
    detector = Detector.load(args.run, args.device, args.channel)
    layouts.find_candidates(None, args.machine, detector.machines)  # an unknown name fails once
    clips, unrecognised_files = layouts.find_clips(args.paths, test_only=True)
    output_directory = OutputDirectory(args.out)
    output_directory.check_replaceable(["scores.csv", "metrics.json"])
    if unrecognised_files:
        log_message(f"left out {layouts.describe_unrecognised(unrecognised_files)}")

    # 1. Score every recording.
    results = []
    progress = Progress("judging", len(clips), quiet=True)
    for result in judge_clips(detector, clips, args.machine):
        results.append(result)
        if result.verdict.status != "ok":
            log_message(f"error: {result.clip.path}: {result.verdict.status}")
        progress.update(len(results))
    failed_count = sum(verdict.status != "ok" for _, verdict in results)
    is_first_output = args.has_explicit_out and not output_directory.is_owned("scores.csv")
    if failed_count == len(results) and not is_first_output:
        return 2

    # 2. Rank the labelled clips: AUC and pAUC.
    trials = reports.select_trials(results, detector.machines.values())
    metrics = compute_metrics(list(trials.values()))

    # 3. Report.
    files = reports.format_outputs(results, trials, metrics)
    files |= plots.draw_results(results, detector.machines, detector.settings, args.pictures)
    output_directory.replace_outputs(files, prune=("pictures/", "trends/", "submission/"))
    for clip, verdict in results:
        if verdict.status == "ok" and (clip.label is None or not metrics):
            print(escape_controls(f"{clip.path}: {verdict}"))
    if metrics:
        print(reports.format_metrics(metrics))
    if failed_count < len(results):
        log_message(f"wrote {args.out / 'scores.csv'}")
        if failed_count:
            log_message(f"{failed_count} of {len(results)} files could not be judged")
    return 2 if failed_count else 0


def run_cli() -> int:
    """The entry point of udasd-evaluate."""
    return run_command(main)


if __name__ == "__main__":
    raise SystemExit(run_cli())
