"""Draw the tutorial's pictures and the README's, by running the tutorial's own code."""

import re
from typing import Any

import numpy as np
import torch

from experiments import charts
from experiments.runs import ROOT
from features import SAMPLE_RATE, compute_band_centres
from pipeline.files import write_atomically
from pipeline.layouts import parse_path
from pipeline.plots import create_axes, draw_spectrogram, draw_verdict, encode_png
from pipeline.reports import Result

TUTORIAL_PATH = ROOT / "docs" / "tutorial.md"
CODE_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)


def draw_maps(variables: dict[str, Any], maps: dict[str, torch.Tensor]) -> bytes:
    """Draw spectrograms of the tutorial's clip, by the label of each one's colour bar."""
    hz = compute_band_centres(variables["settings"].features).numpy()
    arrays = {label: x.detach().squeeze().numpy() for label, x in maps.items()}
    return charts.draw_spectrograms("", arrays, 10, hz)


def draw_residual(variables: dict[str, Any]) -> bytes:
    """Draw the residual, and its time average beside a normal clip's."""
    detector = variables["detector"]
    machine = variables["machine"]
    hz = compute_band_centres(detector.settings.features).numpy()
    residual_db = machine.divisor * variables["residual"][0].numpy()
    axes = create_axes(2)
    draw_spectrogram(axes[0], residual_db, (0, 10), hz, "residual (dB)", signed=True)
    index = machine.scorer(10).model.indexes[0]
    normal_db = machine.divisor * (index.examples @ index.whitening.inverse() + index.mean).numpy()
    axes[1].fill_between(hz, normal_db.min(0), normal_db.max(0), color="0.8", label="normal clips")
    axes[1].plot(hz, residual_db.mean(1), color="tab:red", label="this clip")
    axes[1].set(xlabel="Hz", ylabel="mean residual (dB)")
    axes[1].legend(loc="upper left")
    return encode_png(axes, "")


def draw_pooled(variables: dict[str, Any]) -> bytes:
    """Draw each pooled feature in standard deviations from its mean over normal clips."""
    names = variables["settings"].scoring.pooling
    indexes = variables["machine"].scorer(10).model.indexes
    curves = {}
    start = 0
    for name, vectors, index in zip(names, variables["pooled"], indexes, strict=True):
        deviations = index.whitening.inverse().norm(dim=0)
        curves[name] = (start + np.arange(len(index.mean)), (vectors[0] - index.mean) / deviations)
        start += len(index.mean)
    return charts.draw_curves("", curves, "feature", "standard deviations from normal")


def draw_score(variables: dict[str, Any]) -> bytes:
    """Draw the calibration scores, the threshold and the clip's score."""
    scores = variables["scorer"].calibration_scores.flip(0)
    points: dict[str, Any] = {
        "normal clips, held out": (range(len(scores)), scores),
        "threshold": (np.linspace(0, len(scores), 200), np.full(200, variables["threshold"])),
        "this clip": ([len(scores)], [variables["score"]]),
    }
    return charts.draw_curves("", points, "clip, by score", "score", ".")


def draw_picture(name: str, variables: dict[str, Any]) -> bytes:
    """Return a picture as a PNG, given the variables that the tutorial has defined so far."""
    match name:
        case "samples":
            times = np.arange(len(variables["samples"])) / SAMPLE_RATE
            waveform = {"fan": (times, variables["samples"])}
            return charts.draw_curves("", waveform, "seconds", "amplitude")
        case "spectrogram":
            return draw_maps(
                variables, {"dB": variables["spectrogram"], "rescaled": variables["x"]}
            )
        case "noisy":
            return draw_maps(variables, {"rescaled, with noise": variables["noisy"]})
        case "fault":
            result = Result(
                parse_path(variables["path"]), variables["detector"].judge(variables["path"])
            )
            return draw_verdict(result, variables["machine"], variables["settings"])
    return {"residual": draw_residual, "pooled": draw_pooled, "score": draw_score}[name](variables)


def main() -> None:
    """Write docs/pictures."""
    page = TUTORIAL_PATH.read_text("utf-8")
    variables: dict[str, Any] = {}
    exec("\n".join(CODE_PATTERN.findall(page)), variables)
    for name in [*re.findall(r"\(pictures/(\w+)\.png\)", page), "fault"]:
        write_atomically(ROOT / "docs" / "pictures" / f"{name}.png", draw_picture(name, variables))


if __name__ == "__main__":
    main()
