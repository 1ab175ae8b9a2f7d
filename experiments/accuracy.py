"""Train the default and the control on each data set, and print one table of their results."""

import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from experiments import runs
from pipeline.console import ArgumentParser, log_message, run_command
from pipeline.metrics import average_metrics
from pipeline.reports import format_table
from presets import PRESETS

OUTPUT_DIRECTORY = Path("runs/accuracy")
METRIC_TITLES = {
    "auc": "AUC",
    "pauc": "pAUC",
    "official_hmean": "official",
    "false_alarms": "false alarms",
    "false_alarms_source": "source",
    "false_alarms_target": "target",
    "detected": "detected",
}


def run_seeds(
    data: Path,
    data_digest: str,
    model: str,
    seed_count: int,
    assignments: Sequence[str],
    parent: Path,
) -> list[Path]:
    """Train and evaluate model on data with each seed, and return the runs' directories.

    data_digest is the hash of data's content. A run is reused only if that is unchanged.
    """
    directories = []
    for seed in range(seed_count):
        options = [f"--model={model}", f"--seed={seed}"]
        options += [f"--set={assignment}" for assignment in assignments]
        directories.append(runs.get_run_directory(parent, model, data_digest, options))
        log_message(f"== {data}, {model}, seed {seed}: {directories[-1]}")
        runs.run_variant(directories[-1], [data], options)
    return directories


def format_row(directories: Sequence[Path]) -> list[str]:
    """Return the mean metrics, time and peak memory of one variant's runs."""
    metrics = average_metrics([runs.compute_percentages(runs.load_trials(d)) for d in directories])
    cells = [f"{metrics[key]:.1f}" if key in metrics else "" for key in METRIC_TITLES]
    costs = [runs.load_costs(directory).values() for directory in directories]
    seconds = fmean(sum(cost.seconds for cost in commands) for commands in costs)
    megabytes = max(cost.megabytes for commands in costs for cost in commands)
    return [*cells, f"{seconds:.0f} s", f"{megabytes / 1000:.1f} GB"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the benchmark, and return its exit status."""
    parser = ArgumentParser(__doc__)
    add = parser.add_argument
    add("sets", metavar="DATA", nargs="+", type=Path, help="each with training and test clips")
    add("--models", nargs="+", choices=PRESETS, default=["udasd", "spectrum"])
    add("--seeds", type=int, default=2, help="the number to average over; default: 2")
    add("--set", metavar="NAME=VALUE", nargs="+", default=[], help="for every training")
    add("--out", type=Path, default=OUTPUT_DIRECTORY)
    args = parser.parse_args(argv)
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")

    rows = [["%", "model", *METRIC_TITLES.values(), "train and score", "peak memory"]]
    for data in args.sets:
        data_digest = runs.compute_data_digest([data])
        for model in args.models:
            seed_count = 1 if model == "spectrum" else args.seeds  # it uses no randomness
            directories = run_seeds(data, data_digest, model, seed_count, args.set, args.out)
            rows.append([data.resolve().name, model, *format_row(directories)])
    print(f"{runs.describe_environment()}; seeds: {args.seeds}\n\n{format_table(rows)}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
