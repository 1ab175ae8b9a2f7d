"""Draw figures for a lecture from a run, and write a normal and a faulty clip to listen to."""

import io
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import soundfile
import torch
from matplotlib.patches import Ellipse
from torch import Tensor

from detector import Detector
from evaluate import judge_clips
from experiments import charts
from experiments.figures import load_input
from features import SAMPLE_RATE, build_mel_filterbank, compute_band_centres
from gmm import run_e_step, run_m_step
from pipeline import layouts
from pipeline.console import ArgumentParser, log_message, run_command
from pipeline.decoding import open_file
from pipeline.devices import CPU
from pipeline.errors import InputError
from pipeline.files import OutputDirectory
from pipeline.plots import create_axes, draw_spectrogram, encode_png
from pipeline.reports import Result
from udasd import NUM_TIMESTEPS, Diffusion

STRIP_SECONDS = 4
STRIP_PANELS = 5


def draw_filterbank(detector: Detector) -> bytes:
    """Draw every Mel filter as an image, and every eighth as a curve."""
    filterbank = build_mel_filterbank(detector.settings.features, CPU).to_dense().numpy()
    axes = create_axes(1, 2, size=(6.5, 4.5))
    extent = (0, SAMPLE_RATE / 2, 0, len(filterbank))
    relative = filterbank / filterbank.max(1, keepdims=True).clip(1e-12)
    image = axes[0].imshow(relative, origin="lower", aspect="auto", extent=extent, cmap="Greys")
    axes[0].set(xlabel="frequency (Hz)", ylabel="Mel band")
    axes[0].figure.colorbar(image, label="weight, relative to the band's peak")
    axes[1].plot(np.linspace(0, SAMPLE_RATE / 2, filterbank.shape[1]), filterbank[::8].T)
    axes[1].set(xlabel="frequency (Hz)", ylabel="weight (1/Hz)", title="every eighth filter")
    return encode_png(axes, "The Mel filter bank")


def draw_schedule(network: Diffusion, level: int) -> bytes:
    """Draw the scales of the signal and of the noise in x_t."""
    alpha_bar = network.schedule.alpha_bar.numpy()
    t = np.arange(NUM_TIMESTEPS + 1)
    curves: dict[str, Any] = {
        "signal: √ᾱ": (t, np.sqrt(alpha_bar)),
        "noise: √(1 - ᾱ)": (t, np.sqrt(1 - alpha_bar)),
        f"reconstruction starts at t = {level}": ([level, level], [0, 1]),
    }
    return charts.draw_curves("The noise schedule (Eq. 2 to 4)", curves, "timestep t", "scale")


def draw_strip(title: str, panels: dict[str, Tensor], detector: Detector, unit_db: float) -> bytes:
    """Draw the first seconds of each (bands, frames) side by side, on one colour scale."""
    config = detector.settings.features
    hz = compute_band_centres(config).numpy()
    frame_count = config.count_frames(STRIP_SECONDS * SAMPLE_RATE)
    images = {name: unit_db * x[:, :frame_count].numpy() for name, x in panels.items()}
    limit = float(np.quantile(np.abs(list(images.values())), 0.99))
    axes = create_axes(1, len(images), size=(3.2, 4))
    for axis, (name, image) in zip(axes, images.items(), strict=True):
        span = (0, config.get_frame_time(image.shape[1]))
        label = "difference (dB)" if axis is axes[-1] else None
        draw_spectrogram(axis, image, span, hz, label, signed=True, limit=limit)
        axis.set_title(name, parse_math=False)
        axis.label_outer()
    return encode_png(axes, title)


@torch.inference_mode()
def draw_diffusion(detector: Detector, name: str, x_0: Tensor) -> Iterator[tuple[str, bytes]]:
    """Yield the forward process, the reverse one, and the effect of the machine's ID."""
    machine = detector.machines[name]
    network = detector.networks[machine.network]
    assert isinstance(network, Diffusion)
    slot = torch.tensor([machine.slot])
    top_level = detector.settings.noise.top_level
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(x_0.shape, generator=generator)
    noise += detector.settings.noise.steady * torch.randn(x_0.shape[1], 1, generator=generator)

    timesteps = torch.linspace(0, top_level, STRIP_PANELS).long()[:, None]
    forward = {f"t = {int(t)}": network.schedule.diffuse(x_0, noise, t)[0] for t in timesteps}
    title = "The forward process (Eq. 4)"
    yield "forward", draw_strip(title, forward, detector, machine.divisor)

    x_t = network.schedule.diffuse(x_0, noise, timesteps[-1])
    reverse = {f"t = {top_level}": x_t[0]}
    for t, t_prev in pairwise(timesteps.flip(0)):
        x_t = network.schedule.take_ddim_step(x_t, network.predict_noise(x_t, t, slot), t, t_prev)
        reverse[f"t = {int(t_prev)}"] = x_t[0]
    yield "reverse", draw_strip("The reverse process, by DDIM", reverse, detector, machine.divisor)

    peers = {key: m for key, m in detector.machines.items() if m.network == machine.network}
    other_name = next((key for key in reversed(peers) if key != name), None)
    if other_name is None:
        log_message(f"{name} is its network's only machine, so there is no wrong ID to draw")
        return
    # The other machine's rescaling and ID together are what scoring as that machine uses.
    spectrogram = x_0 * machine.divisor + machine.band_offsets
    panels = {"input": x_0[0]}
    for key, title in ((name, "right"), (other_name, "wrong")):
        other = replace(peers[key], level_db=machine.level_db)
        x = detector.rescale(spectrogram, other)
        reconstruction = x - detector.compute_residual(x, other, detector.settings)
        decibels = reconstruction[0] * other.divisor + other.band_offsets
        panels[f"{title} ID\n{key}"] = (decibels - machine.band_offsets) / machine.divisor
        panels[f"residual,\n{title} ID"] = (x - reconstruction)[0] * other.divisor / machine.divisor
    title = "One clip, reconstructed as two machines (Eq. 1)"
    yield "condition", draw_strip(title, panels, detector, machine.divisor)


def draw_em() -> bytes:
    """Draw EM on two synthetic clusters in two dimensions, from a poor start."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(400, 2, generator=generator, dtype=torch.float64)
    x[:250] = x[:250] @ torch.tensor([[1.5, 0.9], [0.0, 0.5]]).double() - 1.5
    x[250:] = 0.6 * x[250:] + torch.tensor([2.0, -2.5])
    responsibilities = torch.stack([x[:, 1] > -1.5, x[:, 1] <= -1.5], dim=1).double()
    shown_iterations = (0, 3, 8, 30)
    axes = create_axes(1, len(shown_iterations), size=(4, 4.2))
    for iteration in range(shown_iterations[-1] + 1):
        mixture = run_m_step(x, responsibilities, x.T.cov(correction=0))
        responsibilities, log_likelihood = run_e_step(mixture, x)
        if iteration in shown_iterations:
            axis = axes[shown_iterations.index(iteration)]
            points = axis.scatter(
                *x.T, c=responsibilities[:, 0], s=12, cmap="coolwarm", clim=(0, 1)
            )
            for mean, factor in zip(mixture.means, mixture.cholesky_factors, strict=True):
                directions, lengths, _ = np.linalg.svd(factor.numpy())
                angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
                axis.add_patch(Ellipse(mean.tolist(), *4 * lengths, angle=angle, fill=False, lw=2))
            axis.set(xlabel="feature 1", ylabel="feature 2")
            axis.set_title(f"iteration {iteration}\nlog-likelihood {log_likelihood:.2f}")
    axes[-1].figure.colorbar(points, label="responsibility of component 1")
    return encode_png(axes, "EM for a GMM of two components (synthetic points)")


def encode_audio(path: Path, channel: int) -> bytes:
    """Return one channel of a recording as a WAV file."""
    with open_file(path) as stream:
        samples = np.concatenate(list(stream.select_channel(channel)))
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, stream.rate, format="WAV")
    return buffer.getvalue()


def select_examples(results: Sequence[Result]) -> list[Result]:
    """Return a typical normal clip and the clearest fault, of the first machine that has both."""
    for name in dict.fromkeys(verdict.machine for _, verdict in results):
        ranked = sorted(results, key=lambda result: result.verdict.score or 0)
        normal = [r for r in ranked if r.verdict.machine == name and r.clip.label == 0]
        faulty = [r for r in ranked if r.verdict.machine == name and r.clip.label == 1]
        if normal and faulty:
            clearest = max(
                faulty, key=lambda r: r.verdict.departure.db if r.verdict.departure else 0
            )
            return [normal[len(normal) // 2], clearest]
    raise InputError("DATA needs normal and anomalous test clips of one of the run's machines")


def main(argv: Sequence[str] | None = None) -> int:
    """Write the figures and the clips, and return the exit status."""
    parser = ArgumentParser(__doc__)
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("data", metavar="DATA", type=Path, help="labelled test clips")
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path("runs/lecture"))
    args = parser.parse_args(argv)
    detector = Detector.load(args.run, "cpu")
    output_directory = OutputDirectory(args.out)
    clips = [c for c in layouts.find_clips([args.data], test_only=True)[0] if c.label is not None]
    results = [item for item in judge_clips(detector, clips) if item.verdict.status == "ok"]
    normal, faulty = select_examples(results)
    name = faulty.verdict.machine

    matplotlib.rcParams["font.size"] = 15
    pictures = {"filterbank": draw_filterbank(detector), "em": draw_em()}
    machine_results = [item for item in results if item.verdict.machine == name]
    labels = [clip.label or 0 for clip, _ in machine_results]
    scores = [verdict.score or 0 for _, verdict in machine_results]
    pictures["roc"] = charts.draw_roc({name: (labels, scores)})
    if detector.networks:
        pictures["loss"] = charts.draw_losses(detector.record["losses"])
    network = detector.networks[detector.machines[name].network] if detector.networks else None
    if isinstance(network, Diffusion):
        pictures["schedule"] = draw_schedule(network, detector.settings.sampler.level)
        pictures |= draw_diffusion(detector, name, load_input(detector, faulty.clip.path, name)[0])
    else:
        log_message("this run has no diffusion model, so its four figures are left out")

    files = {f"{key}.png": picture for key, picture in pictures.items()}
    files["normal.wav"] = encode_audio(normal.clip.path, detector.settings.channel)
    files["faulty.wav"] = encode_audio(faulty.clip.path, detector.settings.channel)
    output_directory.replace_outputs(files)
    log_message(f"wrote {', '.join(files)} in {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
