"""Time our log-Mel, GMM and UNet beside librosa, scikit-learn and diffusers.

Each pair is first checked to give the same result, and is then timed in alternation.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from experiments.diffusers_unet import build_diffusers_unet
from features import SAMPLE_RATE, FeatureConfig, log_mel
from gmm import compute_log_likelihood, fit_gmm
from pipeline.convolutions import move_network
from pipeline.devices import has_bfloat16, use_precision
from udasd import Diffusion, NoiseConfig, SamplerConfig, UNetConfig

type Job = Callable[[], object]
type Rows = Iterator[list[str]]

HEADER = ["work", "ours", "peer", "its time", "ratio"]


def measure_timings(*jobs: Job, repeats: int = 5) -> list[float]:
    """Return each job's median seconds after a warm-up. Jobs alternate, to share any slowdown."""
    timings: list[list[float]] = [[] for _ in jobs]
    for round_index in range(repeats + 1):
        for job, job_timings in zip(jobs, timings, strict=True):
            time.sleep(0.2)  # the previous library's threads spin for a while before they sleep
            for _ in range(5):
                start_time = time.perf_counter()
                job()
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                seconds = time.perf_counter() - start_time
                if round_index > 0:
                    job_timings.append(seconds)
                if seconds > 0.1:
                    break
    return [median(job_timings) for job_timings in timings]


def compare_timings(work: str, ours: Job, peers: Mapping[str, Job], repeats: int = 5) -> Rows:
    """Yield a table row for each peer."""
    our_seconds, *peer_timings = measure_timings(ours, *peers.values(), repeats=repeats)
    for peer, seconds in zip(peers, peer_timings, strict=True):
        ratio = f"{seconds / our_seconds:.2f} x"
        yield [work, f"{1e3 * our_seconds:.1f} ms", peer, f"{1e3 * seconds:.1f} ms", ratio]


def compare_log_mel(device: torch.device) -> Rows:
    """Compare with librosa, on the CPU."""
    import librosa

    filterbank = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=1024, n_mels=128)

    def run_librosa(y: Any) -> Any:
        power = librosa.feature.melspectrogram(y=y, sr=SAMPLE_RATE, n_fft=1024, hop_length=512)
        return librosa.power_to_db(power, top_db=None)

    def run_librosa_cached(y: Any) -> Any:
        power = np.abs(librosa.stft(y, n_fft=1024, hop_length=512)) ** 2
        return librosa.power_to_db(filterbank @ power, top_db=None)

    for clip_count in (1, 256):
        x = torch.randn(clip_count, 10 * SAMPLE_RATE).squeeze(0)
        ours = partial(log_mel, x, FeatureConfig())
        peers = {
            "librosa": partial(run_librosa, x.numpy()),
            "librosa, filter bank cached": partial(run_librosa_cached, x.numpy()),
        }
        for peer in peers.values():
            np.testing.assert_allclose(ours(), peer(), atol=0.01)
        yield from compare_timings(f"log-Mel, {clip_count} x 10 s", ours, peers)


def compare_gmm(device: torch.device) -> Rows:
    """Compare with scikit-learn, on the CPU."""
    from sklearn.mixture import GaussianMixture

    def run_ours(x: torch.Tensor) -> Any:
        return compute_log_likelihood(fit_gmm(x, 2, max_iterations=20, tolerance=0), x)

    def run_sklearn(x: torch.Tensor, initial: dict[str, Any]) -> Any:
        with warnings.catch_warnings(action="ignore"):  # about not converging, with tol=0
            peer = GaussianMixture(2, max_iter=20, tol=0, init_params="random_from_data", **initial)
            return peer.fit(x.numpy()).score_samples(x.numpy())

    for row_count in (1000, 20_000):
        x = torch.randn(row_count, 256, dtype=torch.float64)
        x[::2] += 0.3
        mixture = fit_gmm(x, 2, max_iterations=0)
        initial = {
            "weights_init": mixture.weights.numpy(),
            "means_init": mixture.means.numpy(),
            "precisions_init": torch.cholesky_inverse(mixture.cholesky_factors).numpy(),
        }
        np.testing.assert_allclose(run_ours(x), run_sklearn(x, initial), rtol=1e-6)
        peers = {"scikit-learn": partial(run_sklearn, x, initial)}
        work = f"GMM, {row_count} x 256, 20 iterations"
        yield from compare_timings(work, partial(run_ours, x), peers, repeats=2)


def build_random_model(device: torch.device) -> Diffusion:
    """Return the paper's model with random weights. A new one outputs only zeros."""
    model = Diffusion(1, 256, UNetConfig(), NoiseConfig())
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    move_network(model, device)
    return model


def compare_unet(device: torch.device) -> Rows:
    """Compare with diffusers at its defaults, and at our precision and memory layout."""
    batch_size = 1 if device.type == "cpu" else 16
    ours = build_random_model(device).unet
    default_peer = build_diffusers_unet(ours).to(device)
    tuned_peer = build_diffusers_unet(ours).to(device, memory_format=torch.channels_last)
    x_t = torch.randn(batch_size, 256, 256, device=device)
    band_values = torch.randn(batch_size, 256, device=device)
    x = torch.stack([x_t, band_values[:, :, None].expand_as(x_t)], dim=1)
    t = torch.full((batch_size,), 200, device=device)
    condition = torch.zeros(batch_size, 256, device=device)
    run_ours = partial(ours, x_t, t, condition, band_values)
    with torch.no_grad():
        expected = default_peer(x, t).sample[:, 0]
        torch.testing.assert_close(run_ours(), expected, atol=1e-3, rtol=0)

    def create_job(network: torch.nn.Module, is_training: bool) -> Job:
        is_tuned = network is not default_peer
        optimiser = torch.optim.AdamW(network.parameters(), 1e-6, fused=is_tuned)

        def run_step() -> None:
            with torch.set_grad_enabled(is_training), use_precision(device, is_tuned):
                output = run_ours() if network is ours else network(x, t).sample
            if is_training:
                optimiser.zero_grad()
                output.float().square().mean().backward()
                optimiser.step()

        return run_step

    precision = "bfloat16" if has_bfloat16(device) else "float32"
    for work, is_training in (("a pass", False), ("a training step", True)):
        peers = {
            "diffusers, defaults": create_job(default_peer, is_training),
            f"diffusers, {precision} and channels-last": create_job(tuned_peer, is_training),
        }
        title = f"paper UNet, {work}, batch {batch_size}"
        yield from compare_timings(title, create_job(ours, is_training), peers, repeats=2)


def compare_ddim(device: torch.device) -> Rows:
    """Time the paper's 100 DDIM steps, on a GPU only, beside the paper's own figure."""
    if device.type != "cuda":
        return
    model = build_random_model(device)
    for batch_size in (1, 32):
        x = torch.randn(batch_size, 256, 256, device=device)
        machine = torch.zeros(batch_size, dtype=torch.long, device=device)
        with torch.inference_mode(), use_precision(device, True):
            job = partial(model.reconstruct, x, machine, SamplerConfig(), 0)
            (seconds,) = measure_timings(job, repeats=1)
        work = f"100 DDIM steps, per clip, batch {batch_size}"
        yield [work, f"{1e3 * seconds / batch_size:.0f} ms", "the paper, on an A40", "320 ms", ""]
