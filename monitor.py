"""Monitor a long file or a live stream: python monitor.py RUN (FILE | -)

This is the online phase of Di Fiore and others: every h seconds, score the last T seconds and
compare the score with a threshold. An alarm accumulates that evidence over time.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from io import FileIO
from pathlib import Path
from typing import Any

from detector import Detector
from features import SAMPLE_RATE
from pipeline.alarm_audio import AlarmRecorder
from pipeline.console import ArgumentParser, run_command
from pipeline.decoding import check_sample_rate, open_file
from pipeline.errors import InputError
from pipeline.evidence import Alarm, compute_correlation_seconds, compute_z_score
from pipeline.explanations import explain_observation
from pipeline.layouts import find_candidates
from pipeline.pipes import diagnose_raw_format, iterate_with_timeout, open_pipe
from pipeline.verdicts import NON_FINITE_STATUS
from pipeline.windows import Window, slide_windows

STALL_SECONDS = 5


class Monitor:
    """Turns a stream's consecutive windows into reports. names are the machines it may be of."""

    def __init__(
        self, detector: Detector, names: Sequence[str], hop_seconds: float, is_raw: bool = False
    ) -> None:
        self.detector = detector
        self.names = names
        self.hop_seconds = hop_seconds
        self.is_format_unverified = is_raw
        self.format_error: str | None = None
        self.alarm: Alarm | None = None
        self.reason: str | None = None
        self.time = 0.0

    def check_format(self, window: Window) -> None:
        """Raise InputError if the stream's first sound shows that its raw format is wrong."""
        if self.is_format_unverified and window.samples[: len(window.samples) // 10].any():
            self.is_format_unverified = False
            machines = [self.detector.machines[name] for name in self.names]
            features = self.detector.settings.features
            self.format_error = diagnose_raw_format(window, machines, features)
        if self.format_error:
            raise InputError(self.format_error)

    def score_window(self, window: Window) -> dict[str, Any]:
        """Score a window and update the alarm. If the window is unusable, raise InputError."""
        settings = self.detector.settings
        self.check_format(window)
        observation, name = self.detector.observe(window, self.names)
        self.names = [name]
        machine = self.detector.machines[name]
        scorer = machine.scorer(observation.seconds)

        # The paper's rule: one window against a threshold.
        score = self.detector.score_observation(observation, name)
        if not math.isfinite(score):
            raise InputError(NON_FINITE_STATUS)
        threshold = scorer.threshold(settings.scoring.false_alarm_rate)
        decision = score > threshold

        if self.alarm is None:
            self.alarm = Alarm(window.seconds, compute_correlation_seconds(scorer, window.seconds))
        self.alarm.update(compute_z_score(scorer, score), self.hop_seconds)
        if not self.alarm.is_raised:
            self.reason = None
        elif decision or not self.reason:
            self.reason = str(explain_observation(observation, machine, settings.features))
        level_db = round(observation.level_db - machine.level_db, 2)
        return {"score": score, "threshold": threshold, "decision": decision, "level_db": level_db}

    def report_window(self, window: Window | None) -> dict[str, Any]:
        """Return one output line's values. None is a stalled input, which keeps the alarm as is."""
        values = dict.fromkeys(("score", "threshold", "decision", "level_db"))
        status = "no signal: the input has stalled"
        if window:
            self.time = window.end
            try:
                values = self.score_window(window)
                status = "ok"
            except InputError as error:
                status = str(error)
        report = {
            "time": round(self.time, 3),
            "machine": self.names[0] if len(self.names) == 1 else None,
            **values,
            "alarm": bool(self.alarm and self.alarm.is_raised),
            "status": status,
        }
        if report["alarm"]:
            report["reason"] = self.reason
        return report


def score_stream(
    monitor: Monitor, windows: Iterable[Window | None], recorder: AlarmRecorder | None = None
) -> Iterator[dict[str, Any]]:
    """Yield a report for each window, and give each alarm's sound to recorder."""
    was_raised = False
    for window in windows:
        report = monitor.report_window(window)
        if recorder and window:
            recorder.add_window(window)
            if report["alarm"] and not was_raised:
                recorder.mark_onset(report["machine"])
        was_raised = report["alarm"]
        yield report


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = ArgumentParser("Monitor a long file or a live stream.")
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="the directory that train.py wrote")
    add("source", metavar="FILE", help="or - for WAV, or raw mono s16le PCM, from a pipe")
    add("--machine", metavar="NAME", help="default: from the path, or else from the first sound")
    add("--rate", metavar="HZ", type=int, default=SAMPLE_RATE, help="of raw PCM; default: 16000")
    add("--window", metavar="T", type=float, help="seconds; default: the longest that the run has")
    add("--hop", metavar="H", type=float, default=1.0, help="seconds between windows; default: 1")
    add("--save-audio", metavar="DIR", type=Path, help="keep the minute around each alarm's onset")
    add("--channel", metavar="N", type=int, help="default: the one that the run was trained on")
    add("--device", metavar="D", help="default: cuda if available, else cpu")
    args = parser.parse_args(argv)
    if not 0.01 <= args.hop <= 3600:
        parser.error(f"--hop {args.hop:g}: it must be from 0.01 to 3600 seconds")
    return args


def select_window_seconds(detector: Detector, names: Sequence[str], seconds: float | None) -> float:
    """Return seconds, or by default the longest length for which all of names have a scorer."""
    lengths = sorted(set.intersection(*(set(detector.machines[name].scorers) for name in names)))
    seconds = max(lengths, default=0) if seconds is None else seconds
    if seconds not in lengths:
        raise InputError(f"--window {seconds:g}: this run has thresholds for {lengths} seconds")
    return seconds


def main(argv: Sequence[str] | None = None) -> int:
    """Run monitor.py, and return its exit status."""
    args = parse_args(argv)
    detector = Detector.load(args.run, args.device, args.channel)
    path = None if args.source == "-" else Path(args.source)
    names, is_inferred = find_candidates(path, args.machine, detector.machines)
    seconds = select_window_seconds(detector, names, args.window)
    recorder = AlarmRecorder(args.save_audio) if args.save_audio else None
    top_hz = detector.settings.features.top_hz

    try:
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            if recorder:
                stack.callback(recorder.flush)
            is_raw = False
            if path:
                stream = stack.enter_context(open_file(path))
            else:
                check_sample_rate(args.rate, top_hz)
                stream, is_raw = open_pipe(FileIO(sys.stdin.fileno(), closefd=False), args.rate)
            check_sample_rate(stream.rate, top_hz)
            channel = 0 if is_raw else detector.settings.channel
            windows: Iterable[Window | None] = slide_windows(stream, channel, seconds, args.hop)
            if not path:
                windows = iterate_with_timeout(windows, seconds + args.hop + STALL_SECONDS)

            report = None
            monitor = Monitor(detector, names, args.hop, is_raw)
            for report in score_stream(monitor, windows, recorder):
                timestamp = None if path else datetime.now().astimezone().isoformat("T", "seconds")
                extras = {"inferred": is_inferred, "timestamp": timestamp}
                print(json.dumps(report | extras), flush=True)
            if not report:
                raise InputError(f"it ended before one window of {seconds:g} s; see --window")
    except InputError as error:
        raise InputError(f"{path or 'standard input'}: {error}") from None
    return 0


def run_cli() -> int:
    """The entry point of udasd-monitor."""
    return run_command(main)


if __name__ == "__main__":
    raise SystemExit(run_cli())
