"""Detect that the code was edited after a run was trained.

A run stores a short input and each stage's output for it. Loading computes them again.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from features import SAMPLE_RATE, log_mel
from pipeline.machines import Machine
from presets import Settings
from scoring import pool
from udasd import NoiseSchedule

TOLERANCE = 0.01  # of a stage's RMS value; devices and thread counts differ by under 0.001
SCORING_STAGES = ("pooling", "score")  # an edit to these needs a refit, but no new training


def synthesise_probe() -> Tensor:
    """Return 1.5 s of noise with a steady tone, a passing tone and a click, (samples,)."""
    times = torch.arange(SAMPLE_RATE * 3 // 2) / SAMPLE_RATE
    samples = 0.01 * torch.randn(len(times), generator=torch.Generator().manual_seed(0))
    samples += 0.02 * torch.sin(math.tau * 440 * times)
    samples += 0.2 * torch.sin(math.tau * 3000 * times) * (times < 0.45)
    samples[SAMPLE_RATE : SAMPLE_RATE + 100] *= 10
    return samples


def trace_probe(
    samples: Tensor,
    settings: Settings,
    machine: Machine,
    rescale: Callable[[Tensor, Machine], Tensor],
    compute_residual: Callable[[Tensor, Machine, Settings], Tensor],
) -> dict[str, Tensor]:
    """Return the samples and a summary of each stage's output for them, in pipeline order."""
    stages = {"samples": samples}
    spectrogram = log_mel(samples, settings.features)
    stages["log-Mel spectrogram"] = spectrogram.mean(1) - spectrogram.mean()
    # At the machine's own level the network's input stays in the range that it was trained on.
    x = rescale(spectrogram[None] - spectrogram.mean() + machine.band_offsets.mean(), machine)
    stages["rescaling"] = x[0].mean(1).cpu()
    if settings.model == "udasd":
        stages["noise schedule"] = NoiseSchedule().beta[1::10]

    # Two steps in float32 are quick with the paper's UNet, and the same on any hardware.
    sampler = replace(settings.sampler, ddim_steps=min(settings.sampler.ddim_steps, 2))
    if sampler.ancestral:
        sampler = replace(sampler, level=min(sampler.level, 2))
    residual = compute_residual(x, machine, replace(settings, sampler=sampler, mixed_scoring=False))
    stages["reconstruction"] = residual[0].mean(1).cpu()

    pooled = pool(x, residual, settings.scoring, machine.divisor)
    for name, vectors in zip(settings.scoring.pooling, pooled, strict=False):
        stages[f"pooling {name}"] = vectors[0]
    scorer = next(iter(machine.scorers.values()))
    if sum(vectors.shape[1] for vectors in pooled) == scorer.model.feature_count:
        stages["score"] = scorer.score(pooled)
    return stages


def find_changed_stage(saved: Mapping[str, Tensor], traced: Mapping[str, Tensor]) -> str | None:
    """Return the first stage whose traced output differs from the saved one, if any."""
    for stage, expected in saved.items():
        actual = traced.get(stage)
        if actual is None or actual.shape != expected.shape:
            return stage
        if not (actual - expected).norm() <= TOLERANCE * expected.norm():
            return stage
    return None


def describe_change(run: object, stage: str) -> str:
    """Return the message for a run whose stage this code does not reproduce."""
    remedy = "train again"
    if stage.startswith(SCORING_STAGES):
        remedy = f"refit with `train.py DATA --from {run} --out NEW`"
    return f"{run}: the code of the {stage} has changed since training; undo the edit, or {remedy}"
