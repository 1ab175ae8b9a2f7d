"""Time udasd beside its peers in one run, and time each command as a user calls it."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch

from detector import Detector
from evaluate import judge_clips
from experiments import peers, synth
from experiments.peers import Rows, compare_timings, measure_timings
from experiments.runs import ROOT, Cost, describe_environment, measure_command
from features import SAMPLE_RATE
from pipeline import layouts
from pipeline.console import ArgumentParser, run_command
from pipeline.devices import select_device
from pipeline.reports import format_table
from presets import PRESETS

COMPARISONS = {
    "mel": peers.compare_log_mel,
    "gmm": peers.compare_gmm,
    "unet": peers.compare_unet,
    "ddim": peers.compare_ddim,
}


def format_cost(cost: Cost) -> str:
    """Return a command's time and peak memory."""
    return f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB"


def time_commands(data: Path, model: str, scratch: Path) -> Rows:
    """Time each interface of one model, on a small and on a large input."""
    clips, _ = layouts.find_clips([data])
    test_clip = layouts.find_clips([data], test_only=True)[0][0]
    name = test_clip.get_machine_name()
    training_paths = [c.path for c in clips if c.split == "train" and c.get_machine_name() == name]
    clip_path = test_clip.path
    samples, rate = soundfile.read(clip_path)
    long_path = scratch / "long.wav"
    soundfile.write(long_path, np.tile(samples, 60), rate)

    run = scratch / model
    small_training = [*training_paths[:5], "--out", scratch / f"{model}_small", "--model", model]
    commands: dict[str, tuple[list[object], list[object]]] = {
        "train": (small_training, [data, "--out", run, "--model", model]),
        "evaluate": ([run, clip_path], [run, data]),
        "monitor": ([run, clip_path, "--machine", name], [run, long_path, "--machine", name]),
    }
    for script, inputs in commands.items():
        costs = [measure_command(ROOT / f"{script}.py", *arguments) for arguments in inputs]
        yield [model, f"{script}.py", *map(format_cost, costs)]
    detector = Detector.load(run)
    jobs = [partial(detector.judge, path, machine=name) for path in (clip_path, long_path)]
    yield [
        model,
        "Detector.judge",
        *(f"{1e3 * s:.0f} ms" for s in measure_timings(*jobs, repeats=2)),
    ]


def compare_verdicts(data: Path, run: Path) -> Rows:
    """Time files to verdicts, beside librosa only loading them and computing a log-Mel."""
    import librosa

    clips, _ = layouts.find_clips([data], test_only=True)
    detector = Detector.load(run)

    def run_librosa() -> None:
        for clip in clips:
            y, rate = librosa.load(clip.path, sr=SAMPLE_RATE)
            power = librosa.feature.melspectrogram(y=y, sr=rate, n_fft=1024, n_mels=256)
            librosa.power_to_db(power)

    peer = {"librosa: load and 256-band log-Mel": run_librosa}
    work = f"{len(clips)} files to verdicts"
    yield from compare_timings(work, lambda: list(judge_clips(detector, clips)), peer, repeats=2)


def time_scaling(scratch: Path) -> Rows:
    """Time training outside its steps, as the number of clips and of machines grows."""
    rng = np.random.default_rng(0)
    samples = synth.generate_clip("fan", "id_00", rng)
    for machine_count, clip_count in ((1, 100), (1, 1000), (10, 100)):
        data = scratch / f"{machine_count}x{clip_count}"
        for index in range(machine_count * clip_count):
            path = data / f"machine{index // clip_count}" / f"{index}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples + rng.normal(0, 0.01, len(samples)), SAMPLE_RATE)
        cost = measure_command(ROOT / "train.py", data, "--out", data / "run", "--steps", 1)
        yield [f"{machine_count} x {clip_count}", format_cost(cost)]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the benchmarks, and return the exit status."""
    all_parts = [*COMPARISONS, "commands", "scaling"]
    parser = ArgumentParser(__doc__)
    parser.add_argument("parts", nargs="*", choices=all_parts, help="default: all")
    parser.add_argument("--data", type=Path, help="for the commands; default: synthetic")
    parser.add_argument("--models", nargs="+", choices=PRESETS, default=list(PRESETS))
    args = parser.parse_args(argv)
    parts = args.parts or all_parts
    torch.manual_seed(0)

    def print_table(header: list[str], rows: list[list[str]]) -> None:
        if rows:
            print(format_table([header, *rows]), "\n", flush=True)

    print(describe_environment(), "\n")
    for part, compare in COMPARISONS.items():
        if part in parts:
            print_table(peers.HEADER, list(compare(select_device())))
    with TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        if "commands" in parts:
            data = args.data or scratch / "demo"
            if not args.data:
                synth.write_dataset(data)
            rows = [row for model in args.models for row in time_commands(data, model, scratch)]
            print_table(["model", "interface", "small input", "large input"], rows)
            if "udasd" in args.models:
                print_table(peers.HEADER, list(compare_verdicts(data, scratch / "udasd")))
        if "scaling" in parts:
            print_table(["machines x clips", "train.py --steps 1"], list(time_scaling(scratch)))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
