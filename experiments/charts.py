"""The charts that the reproduction, the tutorial and the lecture figures share. Each is a PNG."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from evaluate import compute_auc, compute_roc
from pipeline.metrics import MAX_FPR
from pipeline.plots import Array, create_axes, draw_spectrogram, encode_png
from train import LOG_INTERVAL

CHART_SIZE = (8, 4.5)


def escape_label(text: str) -> str:
    """Keep matplotlib from reading a name as mathematics."""
    return text.replace("$", r"\$")


def draw_spectrograms(title: str, maps: Mapping[str, Array], seconds: float, hz: Array) -> bytes:
    """Draw maps of one clip, by colour-bar label. Those that mention "residual" are signed."""
    axes = create_axes(len(maps))
    for axis, (label, x) in zip(axes, maps.items(), strict=True):
        draw_spectrogram(axis, x, (0, seconds), hz, label, signed="residual" in label)
    return encode_png(axes, title)


def draw_curves(
    title: str,
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]],
    x_label: str,
    y_label: str,
    style: str = "-",
) -> bytes:
    """Draw named lines or, with the style ".", named sets of points."""
    axes = create_axes(1, size=CHART_SIZE)
    for name, points in curves.items():
        axes[0].plot(*points, style, label=escape_label(name))
    axes[0].set(xlabel=x_label, ylabel=y_label)
    axes[0].legend(fontsize="small")
    return encode_png(axes, title)


def draw_losses(losses: Mapping[str, Sequence[float]]) -> bytes:
    """Draw each network's loss curve, as a run records it."""
    curves = {
        name: (LOG_INTERVAL * np.arange(1, len(values) + 1), values)
        for name, values in losses.items()
    }
    return draw_curves("Training loss (Eq. 5)", curves, "step", "mean squared error")


def draw_roc(results: Mapping[str, tuple[Sequence[int], Sequence[float]]]) -> bytes:
    """Draw a ROC curve from each name's labels and scores, and shade the region of the pAUC."""
    axes = create_axes(1, size=CHART_SIZE)
    axes[0].axvspan(0, MAX_FPR, color="0.85", label="region of the pAUC")
    axes[0].plot([0, 1], [0, 1], "k:", label="chance")
    for name, (labels, scores) in results.items():
        label = f"{escape_label(name)}: AUC {compute_auc(labels, scores):.2f}"
        axes[0].plot(*compute_roc(labels, scores), label=label)
    axes[0].set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes[0].legend(fontsize="small", loc="lower right")
    return encode_png(axes, "ROC")


def draw_histograms(title: str, scores: Mapping[str, Mapping[str, Sequence[float]]]) -> bytes:
    """Draw a panel for each scorer, with a histogram of its normal and its anomalous scores."""
    axes = create_axes(1, len(scores), size=(3.6, 3))
    for axis, (name, groups) in zip(axes, scores.items(), strict=True):
        bins = np.histogram_bin_edges(np.concatenate(list(groups.values())), 25)
        for (label, values), colour in zip(groups.items(), ("tab:green", "gray"), strict=True):
            axis.hist(values, bins, alpha=0.6, label=label, color=colour)
        axis.set(xlabel=f"score: {name}", ylabel="clips")
        axis.locator_params("x", nbins=4)
    axes[0].legend()
    return encode_png(axes, title)
