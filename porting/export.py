"""Export a run as JSON and arrays, with test vectors for every stage of a port."""

import io
import json
import math
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detector import Detector
from pipeline import evidence, model_file, verdicts
from pipeline.console import ArgumentParser, log_message, run_command
from pipeline.errors import InputError
from pipeline.files import OutputDirectory
from pipeline.layouts import find_candidates
from pipeline.machines import Machine
from porting.vectors import HOP_SECONDS, Case, build_cases
from presets import flatten_settings
from scoring import NEIGHBOUR_COUNT, NeighbourModel, Scorer

type Arrays = dict[str, NDArray[Any]]

EXPORT_VERSION = 2
RELATIVE_TOLERANCE = 2e-4  # float32 in any order of operations stays well within this
CONSTANTS = {
    "neighbour_count": NEIGHBOUR_COUNT,
    "limit_rate": verdicts.LIMIT_RATE,
    "min_correlation_seconds": evidence.MIN_CORRELATION_SECONDS,
    "cusum_clip": evidence.CUSUM_CLIP,
    "cusum_drift": evidence.CUSUM_DRIFT,
    "cusum_limit": evidence.CUSUM_LIMIT,
    "window_rate_margin": evidence.WINDOW_RATE_MARGIN,
    "strong_z_score": evidence.STRONG_Z_SCORE,
    "max_z_score": evidence.MAX_Z_SCORE,
    "min_strong_seconds": evidence.MIN_STRONG_SECONDS,
    "clear_limit": evidence.CLEAR_LIMIT,
}


def collect_scorer_arrays(scorer: Scorer) -> dict[str, Tensor]:
    """Return a scorer's arrays by their exported names."""
    arrays = {
        "baselines": scorer.baselines,
        "deviations": scorer.deviations,
        "calibration": scorer.calibration_scores,
    }
    if isinstance(scorer.model, NeighbourModel):
        for number, index in enumerate(scorer.model.indexes):
            fields = model_file.encode_fields(index, model_file.INDEX_KEYS)
            arrays |= {f"index.{number}.{key}": value for key, value in fields.items()}
        return arrays
    arrays["balance"] = scorer.model.feature_scales
    if scorer.model.mixture:
        arrays |= model_file.encode_fields(scorer.model.mixture, model_file.MIXTURE_KEYS)
    return arrays


def collect_weights(detector: Detector, use_float32: bool) -> Arrays:
    """Return the arrays of the networks that the machines use, and of their scorers."""
    tensors: dict[str, Tensor] = {}
    for number, machine in enumerate(detector.machines.values()):
        if detector.networks:
            weights = model_file.encode_weights(detector.networks[machine.network].state_dict())
            tensors |= {f"network.{machine.network}.{key}": v for key, v in weights.items()}
        tensors[f"machine.{number}.centre"] = machine.band_offsets
        for index, scorer in enumerate(machine.scorers.values()):
            arrays = collect_scorer_arrays(scorer)
            tensors |= {f"machine.{number}.scorer.{index}.{key}": v for key, v in arrays.items()}
    return {
        key: np.ascontiguousarray(tensor.float() if use_float32 else tensor)
        for key, tensor in tensors.items()
        if tensor.is_floating_point()  # batch normalisation also counts its batches
    }


def describe_machine(name: str, machine: Machine, rate: float) -> dict[str, Any]:
    """Return a machine's entry in model.json."""
    scorers = [
        {
            "seconds": seconds,
            "threshold": scorer.threshold(rate),
            "correlation_seconds": evidence.compute_correlation_seconds(scorer, seconds),
        }
        for seconds, scorer in machine.scorers.items()
    ]
    lowest_db, highest_db = machine.level_range_db
    return {
        "name": name,
        "network": machine.network,
        "slot": machine.slot,
        "level": machine.level_db,
        "spread": machine.divisor,
        "level_range": [lowest_db, highest_db if math.isfinite(highest_db) else 1000.0],
        "scorers": scorers,
    }


def describe_cases(cases: Sequence[Case]) -> tuple[list[dict[str, Any]], Arrays, dict[str, float]]:
    """Return the cases' entries in model.json, their arrays, and their absolute tolerances."""
    entries = []
    arrays = {}
    for number, case in enumerate(cases):
        prefix = f"case.{number}." if number else ""
        first_stage = next(iter(case.stages))
        entries.append(
            {
                "prefix": prefix,
                "machine": case.machine,
                "seconds": case.seconds,
                "input": first_stage,
            }
        )
        for stage, value in case.stages.items():
            arrays[prefix + stage] = np.ascontiguousarray(value.float())
    # A typical value sets the tolerance, so that one large value cannot hide errors in the rest.
    tolerances = {}
    for name, array in arrays.items():
        # "recording" holds a score and a threshold, which differ in size.
        quantile = 0.0 if name.endswith("recording") else 0.5
        typical_value = float(np.quantile(np.abs(array), quantile))
        is_decibels = name.endswith(("log_mel", "level"))
        floor = 0.5 if name.endswith(("score", "z_scores")) else 1e-30
        tolerances[name] = (
            0.002 if is_decibels else 5 * RELATIVE_TOLERANCE * max(typical_value, floor)
        )
    return entries, arrays, tolerances


def encode_npz(arrays: Arrays) -> bytes:
    """Return an .npz file without ZIP64, which numpy.savez forces and small C libraries lack."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array)
            archive.writestr(f"{name}.npy", member.getvalue())
    return buffer.getvalue()


def encode_arrays(files: Mapping[str, Arrays]) -> dict[str, str | bytes]:
    """Return each named set of arrays as .npz and, if its library is installed, .safetensors."""
    contents: dict[str, str | bytes] = {f"{name}.npz": encode_npz(a) for name, a in files.items()}
    if not find_spec("safetensors"):
        log_message("for .safetensors files too: pip install safetensors")
        return contents
    from safetensors.numpy import save

    return contents | {f"{name}.safetensors": save(arrays) for name, arrays in files.items()}


def restrict_detector(detector: Detector, machine: str | None, seconds: float | None) -> None:
    """Keep only the named machine, and only the scorers for seconds, where they are given."""
    names, _ = find_candidates(None, machine, detector.machines)
    detector.machines = {name: detector.machines[name] for name in names}
    for name, kept in detector.machines.items() if seconds else ():
        if seconds not in kept.scorers:
            raise InputError(f"--seconds {seconds:g}: {name} has scorers for {list(kept.scorers)}")
        kept.scorers = {seconds: kept.scorers[seconds]}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the export, and return its exit status."""
    parser = ArgumentParser(__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument("--machine", metavar="NAME", help="only this machine, in float32")
    parser.add_argument("--seconds", metavar="T", type=float, help="only this length, in float32")
    args = parser.parse_args(argv)
    detector = Detector.load(args.run, "cpu")
    if detector.settings.model == "udasd" and detector.settings.sampler.ancestral:
        raise InputError(f"{args.run}: the porting kit covers DDIM; refit with ancestral=false")
    output_directory = OutputDirectory(args.out)
    detector.settings = replace(detector.settings, mixed_scoring=False)
    restrict_detector(detector, args.machine, args.seconds)

    rate = detector.settings.scoring.false_alarm_rate
    cases, stages, tolerances = describe_cases(build_cases(detector, list(detector.machines)))
    description = {
        "version": EXPORT_VERSION,
        "settings": flatten_settings(detector.settings),
        "constants": CONSTANTS,
        "machines": [describe_machine(*item, rate) for item in detector.machines.items()],
        "example_machine": cases[0]["machine"],
        "cases": cases,
        "hop_seconds": HOP_SECONDS,
        "relative_tolerance": RELATIVE_TOLERANCE,
        "tolerances": tolerances,
    }
    weights = collect_weights(detector, use_float32=bool(args.machine or args.seconds))
    files = encode_arrays({"weights": weights, "stages": stages})
    files["model.json"] = json.dumps(description, indent=1)
    output_directory.replace_outputs(files)
    log_message(f"wrote {', '.join(files)} in {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
