"""Estimate how long a run takes, by timing a few steps on this hardware."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from autoencoders import Autoencoder
from detector import Detector
from features import SAMPLE_RATE
from pipeline.devices import select_device, use_precision
from pipeline.machines import Machine
from presets import Settings

START_UP_SECONDS = 6  # of train.py and evaluate.py together
SECONDS_PER_CLIP = 0.015  # to read, pool and score it


def measure_seconds(function: Callable[[], torch.Tensor]) -> float:
    """Return the duration of function's second call."""
    function().cpu()
    start_time = time.perf_counter()
    function().cpu()
    return time.perf_counter() - start_time


def estimate_seconds(settings: Settings, clip_count: int, includes_training: bool) -> float:
    """Return the time to train on and score clip_count clips of 10 s."""
    seconds = START_UP_SECONDS + SECONDS_PER_CLIP * clip_count
    if settings.model == "spectrum":
        return seconds
    device = select_device()
    detector = Detector(settings, device)
    network = detector.build_network(2)
    detector.networks.append(network)
    band_count = settings.features.bands
    frame_count = settings.features.count_frames(10 * SAMPLE_RATE)

    sampler = settings.sampler
    pass_count = sampler.level if sampler.ancestral else min(sampler.ddim_steps, sampler.level)
    one_pass = replace(settings, sampler=replace(sampler, ddim_steps=1, ancestral=False))
    machine = Machine(0, 0, 0.0, torch.zeros(band_count, 1), 1.0)
    clips = torch.zeros(2 if device.type == "cpu" else 16, band_count, frame_count, device=device)
    pass_seconds = measure_seconds(lambda: detector.compute_residual(clips, machine, one_pass))
    if isinstance(network, Autoencoder):
        pass_count = 1
    seconds += pass_seconds / len(clips) * pass_count * clip_count
    if not includes_training:
        return seconds

    config = settings.training
    if isinstance(network, Autoencoder):
        config = replace(config, crop=network.frames)
    batch_size = config.batch if device.type != "cpu" else min(config.batch, 512 // config.crop + 2)
    crops = torch.zeros(batch_size, band_count, config.crop, device=device)

    def run_step() -> torch.Tensor:
        with use_precision(device, config.mixed):
            loss: torch.Tensor = network(crops, torch.zeros(batch_size, device=device).long())
        loss.backward()
        return loss.detach()

    step_seconds = measure_seconds(run_step) * config.batch / batch_size
    return seconds + step_seconds * config.count_steps(clip_count * frame_count)
