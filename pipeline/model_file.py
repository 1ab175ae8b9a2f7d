"""The format of RUN/model.pt. Every key is spelled out here, and nowhere else.

The file holds only tensors and plain values, so reading it runs no code. An earlier format is
migrated on reading. Any change to what is written needs a new FORMAT and a migration.
"""

import io
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gmm import Mixture
from pipeline.errors import InputError
from pipeline.machines import SILENT_DB, Machine
from pipeline.profiles import SpectralProfile
from pipeline.settings import validate_settings
from presets import Settings, flatten_settings, replace_settings
from scoring import MixtureModel, NeighbourIndex, NeighbourModel, Scorer

FORMAT = 3

# Each table maps a key of the file to the attribute that holds its value.
MACHINE_KEYS = {
    "network": "network",
    "slot": "slot",
    "level": "level_db",
    "centre": "band_offsets",
    "spread": "divisor",
    "level_range": "level_range_db",
    "high_bands": "high_bands_db",
    "learnt": "network_keys",
    "fitted": "scorer_keys",
    "verified": "verified_keys",
}
PROFILE_KEYS = {
    "outline": "summary_mean",
    "covariance": "summary_covariance",
    "usual": "statistics_mean",
    "varies": "statistics_std",
}
SCORER_KEYS = {
    "baselines": "baselines",
    "deviations": "deviations",
    "healthy": "calibration_scores",
    "autocorrelation": "autocorrelation",
}
MIXTURE_KEYS = {"weights": "weights", "means": "means", "factors": "cholesky_factors"}
INDEX_KEYS = {"mean": "mean", "whitening": "whitening", "examples": "examples", "radii": "radii"}
# A weight's key is a dotted path of layer names. To rename a layer, map its key to the new name.
LAYER_KEYS = {"steer": "modulation", "read": "encoder_lstm", "write": "decoder_lstm"}


class ModelFile(NamedTuple):
    """The content of a model.pt."""

    settings: Settings
    machines: dict[str, Machine]
    weights: list[dict[str, Tensor]]  # each network's state_dict
    record: dict[str, Any]  # versions, clip counts and losses
    probe: dict[str, Tensor]  # see probes.py


def serialise(content: Mapping[str, Any]) -> bytes:
    """Return content in torch's file format."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def deserialise(path: Path) -> dict[str, Any]:
    """Read a file that holds the output of serialise. If it is damaged, raise InputError."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is None:  # torch.load ignores the checksums
                file.seek(0)
                return dict(torch.load(file, "cpu", weights_only=True))
        except Exception:  # what a damaged archive or pickle raises is not documented
            pass
    raise InputError(f"{path}: damaged, or not a udasd model")


def encode_fields(source: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of source under their file keys."""
    return {key: getattr(source, attribute) for key, attribute in keys.items()}


def decode_fields(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the saved values under their attribute names."""
    return {attribute: saved[key] for key, attribute in keys.items()}


def rename_layers(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Return weights on the CPU, with each layer name in their keys replaced as in names."""
    return {
        ".".join(names.get(layer, layer) for layer in key.split(".")): value.cpu()
        for key, value in weights.items()
    }


def encode_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a network's weights under their file keys."""
    return rename_layers(state_dict, {attribute: key for key, attribute in LAYER_KEYS.items()})


def encode_scorer(scorer: Scorer) -> dict[str, Any]:
    """Return a scorer as plain values."""
    saved = encode_fields(scorer, SCORER_KEYS)
    if isinstance(scorer.model, NeighbourModel):
        saved["indexes"] = [encode_fields(index, INDEX_KEYS) for index in scorer.model.indexes]
    else:
        saved["factors"] = scorer.model.feature_scales
        mixture = scorer.model.mixture
        saved["mixture"] = encode_fields(mixture, MIXTURE_KEYS) if mixture else None
    return saved


def decode_scorer(saved: Mapping[str, Any]) -> Scorer:
    """Invert encode_scorer."""
    fields = decode_fields(saved, SCORER_KEYS)
    if "indexes" in saved:
        indexes = [NeighbourIndex(**decode_fields(index, INDEX_KEYS)) for index in saved["indexes"]]
        return Scorer(NeighbourModel(indexes), **fields)
    mixture = Mixture(**decode_fields(saved["mixture"], MIXTURE_KEYS)) if saved["mixture"] else None
    return Scorer(MixtureModel(saved["factors"], mixture), **fields)


def encode_machine(machine: Machine) -> dict[str, Any]:
    """Return a machine as plain values."""
    return encode_fields(machine, MACHINE_KEYS) | {
        "portrait": encode_fields(machine.profile, PROFILE_KEYS),
        "scorers": {length: encode_scorer(scorer) for length, scorer in machine.scorers.items()},
    }


def decode_machine(saved: Mapping[str, Any]) -> Machine:
    """Invert encode_machine."""
    return Machine(
        **decode_fields(saved, MACHINE_KEYS),
        profile=SpectralProfile(**decode_fields(saved["portrait"], PROFILE_KEYS)),
        scorers={length: decode_scorer(scorer) for length, scorer in saved["scorers"].items()},
    )


def encode_model(model: ModelFile) -> bytes:
    """Return the bytes of a model.pt."""
    return serialise(
        {
            "format": FORMAT,
            "settings": flatten_settings(model.settings),
            "machines": {name: encode_machine(machine) for name, machine in model.machines.items()},
            "networks": [encode_weights(state_dict) for state_dict in model.weights],
            "record": model.record,
            "probe": model.probe,
        }
    )


def migrate_content(content: dict[str, Any]) -> None:
    """Add what later formats have to content, with values that leave its scores unchanged."""
    if content["format"] < 2:
        content["settings"]["suspects"] = 0
    if content["format"] < 3:
        content["settings"] |= {"low_hz": 0.0, "kernel": (3, 3)}
        content["probe"] = {}
        for machine in content["machines"].values():
            machine["level_range"] = (-SILENT_DB, math.inf)
            machine["high_bands"] = torch.empty(0)
            machine["verified"] = []
            for scorer in machine["scorers"].values():
                scorer["baselines"] = torch.zeros(1, dtype=torch.float64)
                scorer["deviations"] = torch.ones(1, dtype=torch.float64)
                scorer["autocorrelation"] = 0.0


def find_model_path(run: str | Path) -> Path:
    """Return the model.pt of a run directory, or run itself if it is a file."""
    path = Path(run) if Path(run).is_file() else Path(run) / "model.pt"
    if not path.is_file():
        raise InputError(f"{path}: no such file; is {run} a finished run of train.py?")
    return path


def read_model(path: Path) -> ModelFile:
    """Read a model.pt of any format up to FORMAT."""
    content = deserialise(path)
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path}: its format, {version}, is from a later udasd; upgrade")
    try:  # only the file's own structure is touched here, so a failure is the file's
        migrate_content(content)
        values = dict(content["settings"])
        machines = {name: decode_machine(saved) for name, saved in content["machines"].items()}
        weights = [rename_layers(saved, LAYER_KEYS) for saved in content["networks"]]
        record = content["record"]
        probe = content["probe"]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path}: damaged, or not a udasd model") from None
    if unknown_names := values.keys() - flatten_settings(Settings()).keys():
        raise InputError(f"{path}: this code has no setting {', '.join(sorted(unknown_names))}")
    settings = validate_settings(replace_settings(Settings(), values))
    return ModelFile(settings, machines, weights, record, probe)
