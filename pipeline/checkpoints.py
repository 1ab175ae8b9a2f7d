"""Save a training as it runs, resume it, and write its model without losing another."""

import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pipeline.console import log_message
from pipeline.errors import InputError
from pipeline.files import check_writable, compute_digest, write_atomically, write_new_file
from pipeline.model_file import deserialise, serialise
from pipeline.training_data import SegmentsByMachine
from presets import Settings, replace_settings

CHECKPOINT_SECONDS = 15  # for every two million parameters
CHECKPOINT_MARKER = "udasd_checkpoint"


class Checkpoint:
    """The saved state of one network's training. With no path, nothing is saved."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.save_time = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, if any. Process 0 reads it, as others may not share its disk."""
        is_distributed = dist.is_initialized()
        states: list[dict[str, Any] | None] = [None]
        if self.path and self.path.exists() and not (is_distributed and dist.get_rank()):
            states = [deserialise(self.path)]
        if is_distributed:
            dist.broadcast_object_list(states)
        return states[0]

    def is_due(self, parameter_count: int) -> bool:
        """Return whether enough time has passed since the last save."""
        interval = CHECKPOINT_SECONDS * max(1, parameter_count / 2e6)
        return time.monotonic() >= self.save_time + interval

    def save(self, state: dict[str, Any]) -> None:
        """Write state."""
        if self.path:
            write_atomically(self.path, serialise(state | {CHECKPOINT_MARKER: True}))
        self.save_time = time.monotonic()


def is_checkpoint(path: Path) -> bool:
    """Return whether Checkpoint.save wrote path."""
    try:
        return path.is_file() and CHECKPOINT_MARKER in deserialise(path)
    except InputError:
        return False


def get_modification_time(path: Path) -> int | None:
    """Return when path was last written, or None if it does not exist."""
    return path.stat().st_mtime_ns if path.exists() else None


class RunDirectory:
    """The directory that one training writes. With no path, the training is only in memory."""

    def __init__(self, path: Path | None, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self.job_id = ""
        self.other_checkpoints: list[Path] = []
        if path:
            self.model_time = get_modification_time(path / "model.pt")
            if self.model_time is not None and not overwrite:
                raise InputError(
                    f"{path}: holds a finished run; choose another --out, or --overwrite"
                )
            check_writable(path)

    def find_checkpoints(self, pattern: str) -> list[Path]:
        """Return the checkpoints of the jobs whose ID matches a glob pattern."""
        paths = self.path.glob(f"unfinished-{pattern}-*.pt") if self.path else ()
        return [path for path in paths if is_checkpoint(path)]

    def start_job(self, settings: Settings, data: SegmentsByMachine, known: list[str]) -> None:
        """Identify this training by its inputs, so that no other one resumes its checkpoints."""
        keys = {name: [segment.key for segment in segments] for name, segments in data.items()}
        description = (replace_settings(settings, {"false_alarm_rate": 0}), keys, known)
        self.job_id = compute_digest(repr(description).encode())
        checkpoints = self.find_checkpoints("*")
        self.other_checkpoints = [path for path in checkpoints if self.job_id not in path.name]
        if self.other_checkpoints and not self.overwrite:
            raise InputError(
                f"{self.path}: holds an unfinished run with other data or settings; choose another"
                " --out, or --overwrite"
            )

    def get_checkpoint(self, network_index: int) -> Checkpoint:
        """Return the checkpoint of one of this job's networks."""
        name = f"unfinished-{self.job_id}-{network_index}.pt"
        return Checkpoint(self.path / name if self.path else None)

    def save_model(self, content: bytes) -> None:
        """Write model.pt and delete the checkpoints, and never replace a concurrent result."""
        if not self.path:
            return
        model_path = self.path / "model.pt"
        is_unchanged = get_modification_time(model_path) == self.model_time
        if self.model_time is not None and is_unchanged:
            write_atomically(model_path, content)
            written_path = model_path
        else:
            written_path = write_new_file(model_path, content)
        for path in (*self.other_checkpoints, *self.find_checkpoints(self.job_id)):
            path.unlink(missing_ok=True)
        if written_path != model_path:
            raise InputError(
                f"{model_path}: another training wrote it meanwhile, so this one is {written_path}"
            )
        log_message(f"wrote {model_path}")
