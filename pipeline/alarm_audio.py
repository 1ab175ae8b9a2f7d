"""Save the sound around the onset of each alarm."""

import io
from datetime import datetime
from pathlib import Path

import numpy as np
import soundfile

from pipeline.console import log_message
from pipeline.files import check_writable, sanitise_file_name, write_new_file
from pipeline.windows import Window

SECONDS_BEFORE = 50
SECONDS_AFTER = 10


class AlarmRecorder:
    """Keeps the last minute of a stream's windows, and writes it shortly after an alarm rises."""

    def __init__(self, directory: Path) -> None:
        check_writable(directory)
        self.directory = directory
        self.history = Window(0, np.empty(0, np.float32), 1)
        self.onset_time: float | None = None
        self.file_name = ""

    def add_window(self, window: Window) -> None:
        """Append the part of window that is new, and save a pending alarm if it is due."""
        new_count = min(round((window.end - self.history.end) * window.rate), len(window.samples))
        samples = np.concatenate([self.history.samples, window.samples[-new_count:]])
        samples = samples[-(SECONDS_BEFORE + SECONDS_AFTER) * window.rate :]
        self.history = Window(window.end - len(samples) / window.rate, samples, window.rate)
        if self.onset_time is not None and window.end >= self.onset_time + SECONDS_AFTER:
            self.flush()

    def mark_onset(self, machine: str) -> None:
        """Record that an alarm rose at the end of the latest window."""
        self.flush()
        self.onset_time = self.history.end
        name = f"{machine}_{datetime.now():%Y%m%d-%H%M%S}_at_{self.onset_time:.0f}s"
        self.file_name = f"{sanitise_file_name(name)}.wav"

    def flush(self) -> None:
        """Write the pending alarm's sound, if there is one."""
        if self.onset_time is None:
            return
        self.onset_time = None
        buffer = io.BytesIO()
        soundfile.write(buffer, self.history.samples, self.history.rate, "FLOAT", format="WAV")
        log_message(f"wrote {write_new_file(self.directory / self.file_name, buffer.getvalue())}")
