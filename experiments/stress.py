"""Measure a run under the changes that real use brings: codecs, gain, streams and states."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from detector import Detector
from experiments import perturbations, retraining, streams
from pipeline.console import ArgumentParser, run_command
from pipeline.layouts import find_clips
from pipeline.reports import format_table

PARTS = {
    "codecs": perturbations.measure_codecs,
    "changes": perturbations.measure_changes,
    "naming": perturbations.measure_naming,
    "locating": perturbations.measure_locating,
    "streams": streams.measure_streams,
    "synthetic": streams.measure_synthetic,
    "adapting": retraining.measure_adapting,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Print the table of each part, and return the exit status."""
    parser = ArgumentParser(__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("data", metavar="DATA", type=Path, help="labelled test clips")
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "states"])
    parser.add_argument("--channel", metavar="N", type=int, help="default: the run's")
    args = parser.parse_args(argv)
    detector = Detector.load(args.run, channel=args.channel)
    clips, _ = find_clips([args.data], test_only=True)
    parts = PARTS | {"states": partial(retraining.measure_states, args.data)}
    for part in args.parts:
        print(format_table(list(parts[part](detector, clips))), "\n", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
