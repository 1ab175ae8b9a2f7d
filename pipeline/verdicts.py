"""Combine the scores of a recording's windows into one verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from features import SAMPLE_RATE
from pipeline import evidence
from pipeline.explanations import Departure, explain_observation
from pipeline.machines import Machine
from pipeline.observations import Observation
from pipeline.recorder_notes import has_echo, is_clipped
from pipeline.windows import DURATION_TOLERANCE
from presets import Settings
from scoring import Scorer

type ScoreFunction = Callable[[Sequence[Observation]], list[float]]  # for windows of one length

LIMIT_RATE = 1e-5  # a window beyond a machine's limits scores at least this rate's threshold
GAIN_NOTE_DB = 6
CROP_SECONDS = 3  # see find_brief_fault
CROPPED_WINDOW_COUNT = 4
NON_FINITE_STATUS = "not numbers: the model gave no finite score"


class WindowScore(NamedTuple):
    """A window's score, and its start and end in seconds."""

    start: float
    end: float
    score: float


@dataclass(frozen=True)
class Verdict:
    """The result for one recording. Unless status is "ok", it has no score or decision."""

    machine: str = ""
    inferred: bool = False  # whether the machine was identified by its sound
    status: str = "ok"
    score: float | None = None
    threshold: float | None = None  # allows for the number of windows
    decision: bool | None = None  # score > threshold
    level_db: float | None = None  # of the most unusual window, relative to normal
    departure: Departure | None = None  # of that window, if the recording is flagged
    notes: list[str] = field(default_factory=list)
    intervals: list[tuple[float, float]] = field(default_factory=list)  # above window_threshold
    window_threshold: float | None = None  # for a single window
    timeline: list[WindowScore] = field(default_factory=list, repr=False)

    def format_intervals(self, max_count: int | None = None) -> str:
        """Return the flagged intervals as text, if the recording has several windows."""
        if len(self.timeline) < 2:
            return ""
        parts = [f"{start:.0f} to {end:.0f} s" for start, end in self.intervals[:max_count]]
        if len(parts) < len(self.intervals):
            parts.append("...")
        return ", ".join(parts)

    def __str__(self) -> str:
        if self.status != "ok":
            return f"not judged: {self.status}"
        result = "ANOMALY" if self.decision else "normal"
        machine = f"{self.machine} (inferred)" if self.inferred else self.machine
        parts = [
            f"{result} for {machine}, score {self.score:.4g}, threshold {self.threshold:.4g},"
            f" level {self.level_db:+.1f} dB"
        ]
        if self.departure:
            parts.append(str(self.departure))
        if intervals := self.format_intervals(5):
            parts.append(f"unusual at {intervals}")
        return "; ".join([*parts, *self.notes])


def apply_limits(
    score: float, machine: Machine, seconds: float, level_db: float, high_bands_db: Tensor
) -> float:
    """Return a window's score, raised if its level or a high band is beyond the machine's limits.

    The scorers cannot detect either: gain is compensated, and the Mel bands end below 8 kHz.
    """
    high_band_excess_db = float(machine.compute_high_band_excess(high_bands_db).max())
    excess_db = max(machine.compute_level_excess(level_db), high_band_excess_db)
    if excess_db <= 0:
        return score
    return max(score, machine.scorer(seconds).threshold(LIMIT_RATE) + excess_db)


@dataclass
class Recording:
    """Collects the results of one recording's windows, in time order."""

    machine: str = ""
    inferred: bool = False
    status: str = "ok"
    timeline: list[WindowScore] = field(default_factory=list)
    invalid_windows: list[tuple[float, str]] = field(default_factory=list)  # start and status
    dropout_seconds: float = 0.0
    highest_windows: list[tuple[float, Observation]] = field(default_factory=list)  # by score

    def add_score(self, observation: Observation, score: float) -> None:
        """Record a window's score."""
        window = observation.window
        self.timeline.append(WindowScore(window.start, window.end, score))
        self.dropout_seconds += window.seconds - observation.seconds
        if not math.isfinite(score):
            self.status = NON_FINITE_STATUS
        candidates = [*self.highest_windows, (score, observation)]
        self.highest_windows = nlargest(CROPPED_WINDOW_COUNT, candidates, key=itemgetter(0))


def combine_window_scores(
    timeline: list[WindowScore], scorer: Scorer, rate: float
) -> tuple[float, float]:
    """Return the score and the threshold of a whole recording, for a false-alarm rate."""
    first = timeline[0]
    window_seconds = first.end - first.start
    total_seconds = timeline[-1].end - first.start
    highest_score = max(window.score for window in timeline)
    if total_seconds <= window_seconds * (1 + DURATION_TOLERANCE):
        return highest_score, scorer.threshold(rate)

    # A brief fault: the highest window, against a threshold that allows for their number.
    threshold = scorer.threshold(evidence.compute_window_rate(rate, total_seconds / window_seconds))

    # A lasting fault: the accumulated evidence, which can lift the score above that threshold.
    correlation_seconds = evidence.compute_correlation_seconds(scorer, window_seconds)
    cusum = 0.0
    peak = 0.0
    previous_end = first.start
    for start, end, score in timeline:
        weight = (end - max(start, previous_end)) / correlation_seconds
        cusum = evidence.update_cusum(cusum, evidence.compute_z_score(scorer, score), weight)
        peak = max(peak, cusum)
        previous_end = end
    excess = peak - evidence.compute_cusum_limit(total_seconds / correlation_seconds)
    return max(highest_score, threshold + excess) if excess > 0 else highest_score, threshold


def crop_observation(
    observation: Observation, seconds: float, settings: Settings
) -> list[Observation]:
    """Cover a window with crops of this length that overlap by at least half."""
    size = settings.features.count_frames(round(seconds * SAMPLE_RATE))
    last_start = max(observation.spectrogram.shape[1] - size, 0)
    starts = [*range(0, last_start, size // 2), last_start]
    return [
        observation._replace(
            spectrogram=observation.spectrogram[:, start:][:, :size], seconds=seconds
        )
        for start in starts
    ]


def find_brief_fault(
    recording: Recording, machine: Machine, settings: Settings, score_observations: ScoreFunction
) -> tuple[float, Observation | None]:
    """Return by how much a crop exceeds its threshold, and that crop's window, if one does.

    A window dilutes a fault that is shorter than itself. So the highest windows are scored again
    in short crops, against a threshold that allows for every such crop of the recording.
    """
    rate = settings.scoring.false_alarm_rate
    seconds = machine.find_nearest_length(CROP_SECONDS)
    crop_count = 2 * (recording.timeline[-1].end - recording.timeline[0].start) / seconds
    threshold = machine.scorer(seconds).threshold(evidence.compute_window_rate(rate, crop_count))
    for score, observation in recording.highest_windows:
        is_unusual = score > machine.scorer(observation.seconds).threshold(rate)
        if is_unusual and observation.seconds >= 2 * seconds:
            crops = crop_observation(observation, seconds, settings)
            excess = max(score_observations(crops)) - threshold
            if excess > 0:
                return excess, observation
    return 0.0, None


def find_intervals(timeline: list[WindowScore], threshold: float) -> list[tuple[float, float]]:
    """Return the merged time ranges of the windows that score above threshold."""
    intervals: list[tuple[float, float]] = []
    for start, end, score in timeline:
        if score > threshold:
            if intervals and start <= intervals[-1][1] + 1e-6:
                start = intervals.pop()[0]
            intervals.append((start, end))
    return intervals


def describe_recorder(
    observation: Observation,
    machine: Machine,
    settings: Settings,
    score_observations: ScoreFunction,
) -> list[str]:
    """Return notes on a flagged window, where the evidence points to the recorder."""
    notes = []
    if is_clipped(observation.window):
        notes.append("clipped: the recorder's gain may be too high")
    gain_db = observation.level_db - machine.level_db
    if abs(gain_db) > min(GAIN_NOTE_DB, settings.gain_db) and abs(gain_db) > 3:
        compensated = observation._replace(
            spectrogram=observation.spectrogram - gain_db, level_db=machine.level_db
        )
        rate = settings.scoring.false_alarm_rate
        (score,) = score_observations([compensated])
        if score <= machine.scorer(observation.seconds).threshold(rate):
            notes.append(f"only its level differs, by {gain_db:+.0f} dB: was the gain changed?")
    if has_echo(observation, machine.profile, settings.features):
        notes.append("coloured as by an echo: was the microphone moved? See train.py --adapt")
    return notes


def describe_coverage(recording: Recording, machine: Machine) -> list[str]:
    """Return notes on the sound that was not analysed."""
    notes = []
    if recording.invalid_windows:
        start, status = recording.invalid_windows[0]
        count = len(recording.invalid_windows)
        notes.append(f"{count} windows not judged, from {start:.0f} s ({status})")
    if recording.dropout_seconds > 0.05:
        notes.append(f"{recording.dropout_seconds:.1f} s around dropouts not judged")
    _, highest = recording.highest_windows[0]
    unknown_bands_db = highest.high_bands_db[len(machine.high_bands_db) :]
    if (10 ** (unknown_bands_db / 10)).sum() > 1:
        notes.append("most of its power lies above the analysed band, and was not judged")
    return notes


def finalise_verdict(
    recording: Recording,
    machine: Machine | None,
    settings: Settings,
    score_observations: ScoreFunction,
) -> Verdict:
    """Decide on a recording. score_observations scores windows as recording's machine."""
    if recording.status != "ok" or machine is None:
        return Verdict(recording.machine, recording.inferred, recording.status)
    _, highest = recording.highest_windows[0]
    timeline = recording.timeline
    scorer = machine.scorer(highest.seconds)
    rate = settings.scoring.false_alarm_rate
    score, threshold = combine_window_scores(timeline, scorer, rate)
    window_threshold = scorer.threshold(rate)
    if score <= threshold and len(timeline) > 1:
        excess, observation = find_brief_fault(recording, machine, settings, score_observations)
        if observation:
            score = threshold + excess
            highest = observation

    notes = describe_coverage(recording, machine)
    departure = None
    if score > threshold:
        departure = explain_observation(highest, machine, settings.features)
        notes += describe_recorder(highest, machine, settings, score_observations)
    elif len(recording.invalid_windows) > len(timeline) / 10:  # too little to call it normal
        return Verdict(recording.machine, recording.inferred, recording.invalid_windows[0][1])
    return Verdict(
        machine=recording.machine,
        inferred=recording.inferred,
        score=score,
        threshold=threshold,
        decision=score > threshold,
        level_db=highest.level_db - machine.level_db,
        departure=departure,
        notes=notes,
        intervals=find_intervals(timeline, window_threshold),
        window_threshold=window_threshold,
        timeline=timeline,
    )
