"""Test vectors for a port: inputs that take every branch, and the output of each stage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import features
from detector import Detector
from features import SAMPLE_RATE
from gmm import compute_log_likelihood
from pipeline import evidence
from pipeline.machines import Machine
from pipeline.verdicts import WindowScore, apply_limits, combine_window_scores
from scoring import MixtureModel, Pooled, Scorer, pool
from udasd import Diffusion

type Stages = dict[str, Tensor]

HOP_SECONDS = 1.0  # of the alarm's test case


class Case(NamedTuple):
    """One test case. A port reads its first stage, and must reproduce the others."""

    machine: str
    seconds: float
    stages: Stages


def synthesise_samples(
    machine: Machine, config: features.FeatureConfig, seconds: float, gain_db: float
) -> Tensor:
    """Return seeded noise with the machine's spectrum, a whistle and a click, at gain_db.

    It is synthetic, so that an export gives away no recording.
    """
    count = round(seconds * SAMPLE_RATE)
    band_hz = features.compute_band_centres(config).numpy()
    band_db = machine.profile.summary_mean[: config.bands].numpy()
    magnitudes = 10 ** (np.interp(np.fft.rfftfreq(count, 1 / SAMPLE_RATE), band_hz, band_db) / 20)
    white_noise = np.fft.rfft(np.random.default_rng(count).standard_normal(count))
    samples = torch.from_numpy(np.fft.irfft(white_noise * magnitudes, count)).float()
    whistle = torch.sin(torch.pi * config.top_hz * torch.arange(count // 3) / SAMPLE_RATE)
    samples[: len(whistle)] += 2 * samples.std() * whistle
    samples[count // 2 : count // 2 + 100] *= 5
    level_db = float(features.compute_level_db(features.log_mel(samples, config)))
    return samples * 10 ** ((machine.level_db + gain_db - level_db) / 20)


def attach_hooks(network: Diffusion, stages: Stages) -> list[Any]:
    """Make the network record its intermediate results in stages. Return the hooks' handles."""

    def record_output(name: str, module: Any) -> Any:
        def hook(_module: object, _inputs: object, output: Tensor) -> None:
            stages.setdefault(name, output[0].clone())  # of the first DDIM step

        return module.register_forward_hook(hook)

    def record_step_input(_module: object, inputs: tuple[Tensor, ...]) -> None:
        step = sum(name.endswith(".noisy") for name in stages)
        stages[f"step.{step}.noisy"] = inputs[0][0]

    def record_step_output(_module: object, _inputs: object, noise: Tensor) -> None:
        step = sum(name.endswith(".predicted_noise") for name in stages)
        stages[f"step.{step}.predicted_noise"] = noise[0]

    unet = network.unet
    handles = [
        unet.register_forward_pre_hook(record_step_input),
        unet.register_forward_hook(record_step_output),
        record_output("time_embedding", unet.time),
        record_output("unet.first", unet.first),
    ]
    for path in ("down", "middle", "up"):
        for index, block in enumerate(getattr(unet, path)):
            handles.append(record_output(f"unet.{path}.{index}", block))
    return handles


def trace_scoring(
    machine: Machine, seconds: float, pooled: Pooled, level_db: float, rate: float
) -> Stages:
    """Return the stages from a window's pooled vector and level to its decision."""
    scorer = machine.scorer(seconds)
    stages = {"pooled": torch.cat(pooled, dim=1)[0]}
    if isinstance(scorer.model, MixtureModel):
        stages["pooled"] = stages["pooled"] * scorer.model.feature_scales
        if mixture := scorer.model.mixture:
            stages["log_likelihood"] = compute_log_likelihood(mixture, stages["pooled"][None])
    stages["distances"] = scorer.model.compute_distances(pooled)[0]
    score = apply_limits(float(scorer.score(pooled)), machine, seconds, level_db, torch.empty(0))
    stages["score"] = torch.tensor([score])
    stages["decision"] = stages["score"] > scorer.threshold(rate)
    return stages


@torch.inference_mode()
def trace_window(detector: Detector, machine: Machine, samples: Tensor) -> Stages:
    """Score samples with the product's own code, and return the output of each stage."""
    settings = detector.settings
    stages = {"samples": samples}
    stages["frames"] = features.split_frames(samples, settings.features)
    stages["spectrum"] = features.compute_power_spectrum(stages["frames"])
    stages["log_mel"] = features.log_mel(samples, settings.features)
    level_db = features.compute_level_db(stages["log_mel"])[0]
    stages["level"] = level_db
    x = detector.rescale(stages["log_mel"][None], machine)
    stages["rescaled"] = x[0]

    network = detector.networks[machine.network] if detector.networks else None
    if isinstance(network, Diffusion):
        noise = torch.randn(x[0].shape, generator=torch.Generator().manual_seed(settings.seed))
        stages["noise"] = noise * settings.sampler.add_noise
    elif network:
        stages["code"] = network.encoder(network.split_patches(x)[0])
    handles = attach_hooks(network, stages) if isinstance(network, Diffusion) else []
    residual = detector.compute_residual(x, machine, settings)
    stages["residual"] = residual[0]
    for handle in handles:
        handle.remove()

    pooled = pool(x, residual, settings.scoring, machine.divisor)
    seconds = len(samples) / SAMPLE_RATE
    rate = settings.scoring.false_alarm_rate
    return stages | trace_scoring(machine, seconds, pooled, float(level_db), rate)


def create_normal_pooled(scorer: Scorer) -> Pooled:
    """Return a pooled vector that scores below the threshold, as synthetic sound need not."""
    model = scorer.model
    if isinstance(model, MixtureModel):
        if model.mixture is None:
            return [scorer.calibration_scores[-1:, None]]
        offset = 0.5 * model.mixture.cholesky_factors[0, :, 0]
        return [((model.mixture.means[0] + offset) / model.feature_scales)[None]]
    # Each pooling is put at its baseline distance, so that all of them count in the fusion.
    pooled = []
    for index, baseline in zip(model.indexes, scorer.baselines, strict=True):
        direction = torch.ones_like(index.mean) @ index.whitening.inverse()
        candidates = (index.mean + torch.linspace(0, 3, 300)[:, None] * direction).double()
        pooled.append(
            candidates[(index.compute_distance(candidates) - baseline).abs().argmin(), None]
        )
    return pooled


def trace_sequence(scorer: Scorer, seconds: float, rate: float) -> Stages:
    """Return the stages of the rules over time, for scores that raise and clear two alarms."""
    segments = [(0.6, 20), (1e-6, seconds), (0.6, 20)]  # p-values and seconds: first a bang,
    segments += [(1e-8, seconds + 20), (0.6, 40)]  # then a loud fault,
    segments += [(0.04, 200), (0.97, 150)]  # and a faint one
    scores = [scorer.threshold(p) + 1e-4 for p, count in segments for _ in range(round(count))]
    stages = {"window_scores": torch.tensor(scores)}
    z_scores = [
        evidence.compute_z_score(scorer, score) for score in stages["window_scores"].tolist()
    ]
    stages["z_scores"] = torch.tensor(z_scores)

    alarm = evidence.Alarm(seconds, evidence.compute_correlation_seconds(scorer, seconds))
    states = []
    for z_score in z_scores:
        alarm.update(z_score, HOP_SECONDS)
        states.append(alarm.is_raised)
    stages["alarm"] = torch.tensor(states)

    # The faint fault alone, as the consecutive windows of a file.
    faint_scores = stages["window_scores"][-350:-150].tolist()
    timeline = [WindowScore(i * seconds, (i + 1) * seconds, s) for i, s in enumerate(faint_scores)]
    stages["recording"] = torch.tensor(combine_window_scores(timeline, scorer, rate))
    return stages


def build_cases(detector: Detector, names: Sequence[str]) -> list[Case]:
    """Return test cases for the first and last of names, at their shortest and longest lengths."""
    cases = []
    settings = detector.settings
    # Gains inside the compensated range, beyond it both ways, and beyond the level limit.
    plan = [(0, max, 2.0), (-1, min, -3.0), (-1, max, -9.0), (0, min, 15.0)]
    for index, (name_index, select_length, gain_db) in enumerate(plan):
        machine = detector.machines[names[name_index]]
        seconds = select_length(machine.scorers)
        samples = synthesise_samples(machine, settings.features, seconds, gain_db)
        if index == 2:  # one frame of zeros reaches the floor of the logarithm
            samples[-settings.features.fft - settings.features.hop :] = 0
        cases.append(Case(names[name_index], seconds, trace_window(detector, machine, samples)))

    machine = detector.machines[names[-1]]
    seconds = max(machine.scorers)
    scorer = machine.scorer(seconds)
    rate = settings.scoring.false_alarm_rate
    pooled_cases = []
    for level_db in (machine.level_db, machine.level_db + 40):  # the second is beyond the limit
        stages = trace_scoring(machine, seconds, create_normal_pooled(scorer), level_db, rate)
        pooled_cases.append(Case(names[-1], seconds, stages | {"level": torch.tensor([level_db])}))
    sequence_case = Case(names[-1], seconds, trace_sequence(scorer, seconds, rate))
    return [*cases, pooled_cases[0], sequence_case, pooled_cases[1]]
