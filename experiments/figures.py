"""Draw UD-ASD's Figures 2 and 3, the ROC and the loss, from the runs of its reproduction."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from detector import Detector
from experiments import charts
from experiments.runs import load_trials
from features import compute_band_centres
from pipeline import layouts
from pipeline.errors import InputError
from pipeline.metrics import has_both_labels
from pipeline.verdicts import Recording

LABEL_NAMES = ("normal", "anomalous")
SCORER_TITLES = {"l1": "L1", "l2": "L2", "gmm": "the paper's GMM", "unified": "this preset's"}


def load_input(detector: Detector, path: Path, name: str) -> tuple[Tensor, float]:
    """Return the network's input for a file's first window, (1, bands, frames), and its seconds."""
    recording = Recording()
    for observation in detector.iterate_observations(path, name, recording):
        x = detector.rescale(observation.spectrogram[None], detector.machines[name])
        return x, observation.seconds
    raise InputError(f"{path}: {recording.status}")


def draw_reconstructions(
    detector: Detector, name: str, roots: Sequence[Path]
) -> Iterator[tuple[str, bytes]]:
    """Yield a normal and an anomalous reconstruction, and all of them in two dimensions."""
    hz = compute_band_centres(detector.settings.features).numpy()
    points = defaultdict(list)
    for clip in layouts.find_clips(roots, test_only=True)[0]:
        if clip.label is None or layouts.match_machines(clip, detector.machines)[0] != [name]:
            continue
        x, seconds = load_input(detector, clip.path, name)
        residual = detector.compute_residual(x, detector.machines[name], detector.settings)
        maps = {"input": x, "reconstruction": x - residual, "residual": residual}
        label = LABEL_NAMES[clip.label]
        if label not in points:
            arrays = {key: value[0].cpu().numpy() for key, value in maps.items()}
            picture = charts.draw_spectrograms(clip.path.name, arrays, seconds, hz)
            yield f"reconstruction_{label}", picture
        points[label].append(maps["input"][0].mean(1).cpu())
        points[f"{label}, reconstructed"].append(maps["reconstruction"][0].mean(1).cpu())

    all_points = torch.stack([point for group in points.values() for point in group])
    components = torch.linalg.svd(all_points - all_points.mean(0), full_matrices=False).Vh[:2]
    projections = {
        key: tuple((components @ torch.stack(group).T).numpy()) for key, group in points.items()
    }
    title = f"Time averages of {name} (the paper's Fig. 2)"
    labels = ("principal component 1", "principal component 2")
    yield "embedding", charts.draw_curves(title, projections, *labels, ".")


def draw_paper_figures(
    runs: Mapping[str, Path], roots: Sequence[Path]
) -> Iterator[tuple[str, bytes]]:
    """Yield each picture's name and content. runs holds run directories by variant name."""
    detector = Detector.load(runs["unified"])
    trials_by_machine = defaultdict(list)
    for trial in load_trials(runs["unified"]):
        trials_by_machine[trial.machine].append(trial)
    results = {
        name: ([trial.label for trial in trials], [trial.score for trial in trials])
        for name, trials in trials_by_machine.items()
        if has_both_labels(trials)
    }
    yield "roc", charts.draw_roc(results)
    yield "loss", charts.draw_losses(detector.record["losses"])

    # The paper shows the fan. Take the machine with the most clips, and a fan among equals.
    name = max(results, key=lambda name: (len(results[name][0]), name.startswith("fan")))
    scores: dict[str, dict[str, list[float]]] = {}
    for variant, title in SCORER_TITLES.items():
        if variant in runs:
            scores[title] = {label_name: [] for label_name in LABEL_NAMES}
            for trial in load_trials(runs[variant]):
                if trial.machine == name:
                    scores[title][LABEL_NAMES[trial.label]].append(trial.score)
    yield "histograms", charts.draw_histograms(f"Scores of {name} (the paper's Fig. 3)", scores)
    yield from draw_reconstructions(detector, name, roots)
