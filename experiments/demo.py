"""Synthesise six machines, learn their normal sound, and detect their faults."""

import sys
from collections.abc import Sequence
from pathlib import Path

import evaluate
import train
from experiments import synth
from pipeline.console import ArgumentParser, log_message, run_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run the demo, and return its exit status."""
    parser = ArgumentParser(__doc__, epilog="Other options go to train.py.")
    parser.add_argument("--clips", type=int, default=40, help="to train on, for each machine")
    parser.add_argument("--faint", action="store_true", help="harder faults, for the exercises")
    args, training_options = parser.parse_known_args(argv)
    name = "faint" if args.faint else "demo"
    data = Path("data", name)
    run = Path("runs", name)

    log_message(f"writing SYNTHETIC fans, gearboxes and valves to {data}")
    test_count = min(args.clips, 30 if args.faint else 12)
    synth.write_dataset(data, args.clips, test_count, severity=0.35 if args.faint else 1.0)
    status = train.main([str(data), "--out", str(run), "--overwrite", *training_options])
    status = status or evaluate.main([str(run), str(data), "--out", str(run / "results")])

    python = Path(sys.executable)
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    faulty_clip = min(data.glob("fan/test/anomaly*"))
    print(f"""
This sound is synthetic, and easier than real machines: see docs/results.md. Try next:
  see what was found:  {run / "results" / "pictures"}
  judge one clip:      {python} evaluate.py {run} {faulty_clip}
  monitor it:          {python} monitor.py {run} {faulty_clip} --window 3
  learn your machines: {python} train.py YOUR_DIRECTORY --out runs/mine""")
    return status


if __name__ == "__main__":
    sys.exit(run_command(main))
