"""Train and evaluate one variant through the real commands, unless an identical run exists."""

import csv
import json
import platform
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from detector import Detector
from evaluate import compute_metrics
from pipeline import VERSION, layouts
from pipeline.devices import map_parallel, select_device
from pipeline.errors import InputError
from pipeline.files import compute_digest, compute_file_digest, write_atomically
from pipeline.metrics import Trial
from pipeline.reports import Result, select_trials

ROOT = Path(__file__).resolve().parents[1]

# A child's peak memory starts from its parent's, so a small process runs in between.
MEASURING_SCRIPT = """
import subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL).returncode
seconds = time.perf_counter() - start_time
peak_bytes = float("nan")
if sys.platform != "win32":
    from resource import RUSAGE_CHILDREN, getrusage
    peak_bytes = getrusage(RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(seconds, peak_bytes / 1e6)
sys.exit(status)
"""


class Cost(NamedTuple):
    """The time and peak memory of a command."""

    seconds: float
    megabytes: float  # NaN on Windows, which does not report it


def measure_command(*arguments: object) -> Cost:
    """Run Python with these arguments in a new process, as a user would."""
    command = [sys.executable, "-c", MEASURING_SCRIPT, *map(str, arguments)]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        raise InputError(f"this failed: python {' '.join(command[3:])}")
    return Cost(*map(float, process.stdout.split()))


def compute_code_digest() -> str:
    """Return a hash of the code that trains and scores, and of torch's version."""
    paths = sorted([*ROOT.glob("*.py"), *ROOT.glob("pipeline/*.py")])
    return compute_digest(repr([torch.__version__, *map(compute_file_digest, paths)]).encode())


def compute_data_digest(roots: Sequence[Path]) -> str:
    """Return a hash of the content, machine, split and label of every clip in roots."""
    clips, _ = layouts.find_clips(roots)
    digests = map_parallel(compute_file_digest, [clip.path for clip in clips])
    descriptions = [
        (digest, clip.path.name, clip.get_machine_name(), clip.split, clip.label)
        for digest, clip in zip(digests, clips, strict=True)
    ]
    return compute_digest(repr(descriptions).encode())


def get_run_directory(parent: Path, model: str, *inputs: object) -> Path:
    """Return the directory for a run, named by the code and by inputs: its data and options."""
    return parent / f"{model}_{compute_digest(repr((compute_code_digest(), inputs)).encode())}"


def is_finished(directory: Path) -> bool:
    """Return whether run_variant has completed in directory."""
    return (directory / "costs.json").exists()


def run_variant(directory: Path, roots: Sequence[Path], options: Sequence[str]) -> None:
    """Train with train.py's options, evaluate, and leave the run and its scores in directory."""
    if is_finished(directory):
        return
    costs = {}
    if not (directory / "model.pt").exists():
        costs["train"] = measure_command(ROOT / "train.py", *roots, "--out", directory, *options)
    evaluation_options = ["--out", directory, "--pictures", 0]
    costs["evaluate"] = measure_command(
        ROOT / "evaluate.py", directory, *roots, *evaluation_options
    )
    write_atomically(directory / "costs.json", json.dumps(costs))


def load_costs(directory: Path) -> dict[str, Cost]:
    """Return the cost of "train" and of "evaluate". That of an interrupted run is NaN."""
    saved = json.loads((directory / "costs.json").read_text())
    return {name: Cost(*saved.get(name, (np.nan, np.nan))) for name in ("train", "evaluate")}


def load_trials(directory: Path) -> list[Trial]:
    """Return a run's labelled test clips. Training clips and inferred machines never count."""
    with (directory / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    trials = []
    for row in rows:
        clip = layouts.parse_path(Path(row["path"]))
        if row["in_metrics"] == "1":
            result = (int(row["label"]), float(row["score"]), int(row["decision"]))
            trials.append(Trial(row["machine"], clip.year, clip.domain, *result))
    return trials


def compute_percentages(trials: Sequence[Trial]) -> dict[str, float]:
    """Return the overall metrics and each type's, in per cent, under names like "fan auc"."""
    metrics = compute_metrics(trials)
    if not metrics:
        raise InputError("the data has no machine with both normal and anomalous test clips")
    values = dict(metrics["overall"])
    for machine_type, row in metrics["types"].items():
        values |= {f"{machine_type} {name}": value for name, value in row.items()}
    return {name: 100 * value for name, value in values.items()}


def evaluate_results(detector: Detector, results: Iterable[Result]) -> dict[str, float]:
    """Return compute_percentages of the labelled results that are not training clips."""
    trials = select_trials(list(results), detector.machines.values())
    return compute_percentages(list(trials.values()))


def bootstrap_auc(trials_by_seed: Sequence[Sequence[Trial]]) -> tuple[float, float]:
    """Return a 95% interval of the mean AUC, resampling within machine, domain and label."""
    strata = defaultdict(list)
    for index, trial in enumerate(trials_by_seed[0]):
        strata[trial.machine, trial.domain, trial.label].append(index)
    rng = np.random.default_rng(0)
    aucs = []
    for _ in range(100):
        indices = np.concatenate([rng.choice(group, len(group)) for group in strata.values()])
        samples = ([trials[index] for index in indices] for trials in trials_by_seed)
        aucs.append(np.mean([compute_percentages(sample)["auc"] for sample in samples]))
    low, high = np.quantile(aucs, [0.025, 0.975])
    return float(low), float(high)


def describe_environment() -> str:
    """Return the commit, the versions and the device, for the heading of a table."""
    try:
        command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:  # git is not installed
        commit = ""
    device = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if select_device().type == "cuda":
        device = torch.cuda.get_device_name()
    return (
        f"udasd {VERSION}, commit {commit or 'unknown'}, code {compute_code_digest()[:8]};"
        f" Python {platform.python_version()}, torch {torch.__version__}; {device}"
    )
