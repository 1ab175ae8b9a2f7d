"""Draw verdicts as PNG images. matplotlib is optional, and is imported only when it is used."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from features import compute_band_centres
from pipeline.console import escape_controls, log_message
from pipeline.decoding import open_file
from pipeline.devices import CPU
from pipeline.files import sanitise_file_name
from pipeline.machines import Machine
from pipeline.observations import observe_window
from pipeline.reports import Result
from pipeline.windows import split_windows
from presets import Settings

type Array = NDArray[Any]

MIN_TREND_RECORDINGS = 3


def check_matplotlib() -> bool:
    """Return whether matplotlib is installed, and print a hint if it is not."""
    is_installed = find_spec("matplotlib") is not None
    if not is_installed:
        log_message("for pictures: pip install matplotlib")
    return is_installed


def create_axes(rows: int, columns: int = 1, size: tuple[float, float] = (9, 2.4)) -> list[Any]:
    """Return a grid of axes in a new figure. size is each one's, in inches."""
    from matplotlib.figure import Figure

    figure = Figure((size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    return list(figure.subplots(rows, columns, squeeze=False).flat)


def encode_png(axes: Sequence[Any], title: str) -> bytes:
    """Return the figure that holds axes as a PNG file."""
    figure = axes[0].figure
    figure.suptitle(title, parse_math=False)  # a $ in a file name is not mathematics
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def draw_spectrogram(
    axis: Any,
    x: Array,
    span: Sequence[float],
    hz: Array,
    label: str | None,
    signed: bool,
    limit: float | None = None,
) -> None:
    """Draw x, (bands, frames), against span in seconds and hz, with a colour bar if it has a label.

    If signed, red is above zero and blue below, up to limit.
    """
    colours: dict[str, object] = {"cmap": "magma"}
    if signed:
        limit = limit or float(np.quantile(np.abs(x), 0.999))
        colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    image = axis.imshow(x, origin="lower", aspect="auto", extent=(*span, 0, len(x)), **colours)
    ticks = [tick for tick in (500, 1000, 2000, 4000, 7000) if tick < hz[-1]]
    axis.set_yticks(np.searchsorted(hz, ticks), ticks)
    axis.set(xlabel="seconds", ylabel="Hz")
    if label:
        axis.figure.colorbar(image, label=label, pad=0.01)


def draw_verdict(result: Result, machine: Machine, settings: Settings) -> bytes:
    """Draw the window of the departure, or else the highest, and a long recording's scores."""
    clip, verdict = result
    departure = verdict.departure
    time = (departure.start + departure.end) / 2 if departure else np.nan
    start = max(verdict.timeline, key=lambda w: (w.start <= time <= w.end, w.score)).start
    with open_file(clip.path) as stream:
        windows = split_windows(stream, settings.channel, list(machine.scorers))
        window = min(windows, key=lambda window: abs(window.start - start))
    spectrogram = observe_window(window, settings.features, CPU).spectrogram
    excess = spectrogram - machine.profile.summary_mean[: len(spectrogram), None].float()
    hz = compute_band_centres(settings.features).numpy()
    span = (window.start, window.end)

    has_timeline = len(verdict.timeline) > 2
    axes = create_axes(3 if has_timeline else 2)
    draw_spectrogram(axes[0], spectrogram.numpy(), span, hz, "dB", signed=False)
    draw_spectrogram(axes[1], (excess - excess.median()).numpy(), span, hz, "dB above usual", True)
    if departure:
        left = max(departure.start - 0.1, window.start)
        right = min(departure.end + 0.1, window.end)
        bottom = max(int(np.searchsorted(hz, departure.low_hz)) - 3, 0)
        top = min(int(np.searchsorted(hz, departure.high_hz)) + 4, len(hz))
        axes[1].plot([left, right, right, left, left], [bottom, bottom, top, top, bottom], "k")
    if has_timeline:
        starts, ends, scores = np.array(verdict.timeline).T
        axes[2].plot((starts + ends) / 2 / 60, scores, ".-")
        axes[2].axhline(verdict.window_threshold, c="tab:red", ls=":", label="one window")
        axes[2].axhline(verdict.threshold, c="tab:red", label="whole recording")
        axes[2].set(xlabel="minutes", ylabel="score")
        axes[2].legend(title="threshold")
    subtitle = departure or "the highest-scoring window"
    return encode_png(axes, f"{escape_controls(clip.path.name)}\n{subtitle}")


def draw_trend(name: str, results: Sequence[Result]) -> bytes:
    """Draw one machine's scores and levels against the order of its recordings."""
    order = np.arange(1, len(results) + 1)
    axes = create_axes(2)
    axes[0].plot(order, [verdict.score for _, verdict in results], ".-", label="score")
    thresholds = [verdict.threshold for _, verdict in results]
    axes[0].step(order, thresholds, where="mid", color="tab:red", label="threshold")
    axes[0].set(ylabel="score")
    axes[0].legend()
    axes[1].plot(order, [verdict.level_db for _, verdict in results], ".-")
    axes[1].set(xlabel="recording, in the order of scores.csv", ylabel="dB above usual")
    return encode_png(axes, escape_controls(name))


def draw_results(
    results: Sequence[Result], machines: Mapping[str, Machine], settings: Settings, max_count: int
) -> dict[str, bytes]:
    """Return pictures by relative path: max_count flagged or long recordings, and each trend."""
    if max_count <= 0:
        return {}
    findings = {}
    results_by_machine = defaultdict(list)
    for row, result in enumerate(results, 1):
        if result.verdict.status == "ok":
            results_by_machine[result.verdict.machine].append(result)
            if result.verdict.decision or len(result.verdict.timeline) > 2:
                findings[f"pictures/{row:05}_{sanitise_file_name(result.clip.path.stem)}.png"] = (
                    result
                )
    trends = {n: own for n, own in results_by_machine.items() if len(own) >= MIN_TREND_RECORDINGS}
    if not (findings or trends) or not check_matplotlib():
        return {}
    if len(findings) > max_count:
        log_message(f"--pictures {len(findings)} draws every finding")
    pictures = {}
    for path, result in list(findings.items())[:max_count]:
        pictures[path] = draw_verdict(result, machines[result.verdict.machine], settings)
    for name, machine_results in trends.items():
        pictures[f"trends/{sanitise_file_name(name)}.png"] = draw_trend(name, machine_results)
    return pictures
