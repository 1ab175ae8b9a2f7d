"""Name the first stage at which a port diverges: python porting/check.py EXPORT OUTPUTS [STAGE...]

OUTPUTS is an .npz or a .safetensors file. With STAGE names, only those stages are compared.
"""

import json
import re
import sys
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def load_arrays(path: Path) -> dict[str, Any]:
    """Return the arrays in an .npz or a .safetensors file."""
    if path.suffix != ".safetensors":
        with np.load(path) as archive:
            return dict(archive)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return dict(load_file(path))
    except SafetensorError as error:
        raise ValueError(error) from None


def find_divergence(
    export: Path, outputs: Mapping[str, Any], stages: Collection[str] = ()
) -> str | None:
    """Describe the first array of stages (by default all) that is missing or wrong, if any."""
    model = json.loads((export / "model.json").read_text())
    expected_arrays = load_arrays(export / "stages.npz")
    given_stages = {"samples": ["samples", "noise"], "pooled": ["pooled", "level"]}
    inputs = {
        case["prefix"] + name
        for case in model["cases"]
        for name in given_stages.get(case["input"], [case["input"]])
    }
    stage_names = {name: re.sub(r"^case\.\d+\.", "", name) for name in model["tolerances"]}
    if unknown_stages := set(stages) - set(stage_names.values()):
        raise ValueError(f"this export has no stage {min(unknown_stages)}")
    for name, absolute_tolerance in model["tolerances"].items():
        if name in inputs or (stages and stage_names[name] not in stages):
            continue
        if name not in outputs:
            return f"{name}: missing"
        expected = expected_arrays[name]
        actual = np.atleast_1d(outputs[name])
        if actual.shape != expected.shape:
            return f"{name}: its shape is {actual.shape}, not {expected.shape}"
        tolerances = absolute_tolerance + model["relative_tolerance"] * np.abs(expected)
        is_wrong = ~(np.abs(actual - expected) <= tolerances)
        if is_wrong.any():
            index = tuple(np.argwhere(is_wrong)[0].tolist())
            return (
                f"{name}: {is_wrong.sum()} of {is_wrong.size} values are out of tolerance, first"
                f" {actual[index]:.7g} for {expected[index]:.7g} at {list(index)}"
            )
    return None


def main() -> int:
    """Run the check. Return 0 if all matches, 1 if not, and 2 for bad input."""
    try:
        export, outputs, *stages = sys.argv[1:]
        divergence = find_divergence(Path(export), load_arrays(Path(outputs)), stages)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        print(f"error: {error}; usage: check.py EXPORT OUTPUTS [STAGE...]", file=sys.stderr)
        return 2
    print(f"diverges at {divergence}" if divergence else "every stage matches")
    return 1 if divergence else 0


if __name__ == "__main__":
    sys.exit(main())
