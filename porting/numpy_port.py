"""A port of scoring to NumPy alone, following docs/porting.md. Arrays are float32 throughout.

python porting/numpy_port.py EXPORT OUTPUTS.npz [--isolated] runs every test case and saves its
stages. With --isolated, each stage starts from the expected output of the one before.
"""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

type Array = Any
type Arrays = dict[str, Array]
type Config = dict[str, Any]

SAMPLE_RATE = 16_000


class Trace:
    """Records each stage's output. Where expected has that stage, later stages use it instead."""

    def __init__(self, expected: Mapping[str, Array] | None = None) -> None:
        self.expected = expected or {}
        self.stages: Arrays = {}

    def record(self, name: str, value: Array) -> Array:
        """Record value unless an earlier DDIM step did, and return the value to go on with."""
        if name in self.stages:
            return value
        self.stages[name] = np.atleast_1d(value)
        return self.expected[name].reshape(np.shape(value)) if name in self.expected else value


def select_prefix(arrays: Mapping[str, Array], prefix: str) -> Arrays:
    """Return the arrays whose names start with prefix and a dot, without those."""
    start = prefix + "."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


# Features


def build_mel_filterbank(settings: Config) -> Array:
    """Return Slaney's triangular filters, (bands, fft / 2 + 1)."""
    log_step = math.log(6.4) / 27
    limits = np.array([settings["low_hz"], settings["top_hz"]])
    mel_limits = (
        np.minimum(limits, 1000) * 15 / 1000 + np.log(np.maximum(limits / 1000, 1)) / log_step
    )
    mel = np.linspace(mel_limits[0], mel_limits[1], settings["bands"] + 2)
    edges = np.where(mel < 15, mel * 1000 / 15, 1000 * np.exp(log_step * (mel - 15)))
    hz = np.linspace(0, SAMPLE_RATE / 2, settings["fft"] // 2 + 1)
    triples = sliding_window_view(edges, 3)
    filters = [np.interp(hz, triple, [0, 2 / (triple[2] - triple[0]), 0]) for triple in triples]
    return np.stack(filters).astype(np.float32)


def build_hann_window(size: int) -> Array:
    """Return a periodic Hann window."""
    return (1 - np.cos(2 * np.pi * np.arange(size, dtype=np.float32) / size)) / 2


def compute_log_mel(samples: Array, settings: Config, trace: Trace) -> Array:
    """Return the log-Mel spectrogram, (bands, frames)."""
    padded = np.pad(samples, settings["fft"] // 2 if settings["centred"] else 0)
    frames = sliding_window_view(padded, settings["fft"])[:: settings["hop"]]
    frames = trace.record("frames", frames * build_hann_window(settings["fft"]))
    spectrum = trace.record("spectrum", np.abs(np.fft.rfft(frames)) ** 2)
    power = np.maximum(build_mel_filterbank(settings) @ spectrum.T, 1e-10)
    return trace.record("log_mel", 10 * np.log10(power))


# Layers. Each takes its own weights.


def apply_sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def apply_silu(x: Array) -> Array:
    return x * apply_sigmoid(x)


def apply_linear(x: Array, weights: Arrays) -> Array:
    return x @ weights["weight"].T + weights["bias"]


def correlate(x: Array, kernel: Array, stride: Sequence[int] = (1, 1)) -> Array:
    """Correlate (in, rows, columns) with an (out, in, height, width) kernel, without padding."""
    views = sliding_window_view(x, kernel.shape[2:], axis=(1, 2))[:, :: stride[0], :: stride[1]]
    return np.tensordot(kernel, views, ((1, 2, 3), (0, 3, 4)))


def apply_convolution(x: Array, weights: Arrays, stride: Sequence[int] = (1, 1)) -> Array:
    height, width = weights["weight"].shape[2:]
    padded = np.pad(x, ((0, 0), (height // 2, height // 2), (width // 2, width // 2)))
    return correlate(padded, weights["weight"], stride) + weights["bias"][:, None, None]


def apply_transposed_convolution(x: Array, weights: Arrays, stride: Sequence[int]) -> Array:
    spread = np.zeros((len(x), x.shape[1] * stride[0], x.shape[2] * stride[1]), np.float32)
    spread[:, :: stride[0], :: stride[1]] = x
    kernel = weights["weight"].transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
    return apply_convolution(spread, {"weight": kernel, "bias": weights["bias"]})


def apply_group_norm(x: Array, weights: Arrays, group_count: int) -> Array:
    groups = x.reshape(group_count, -1)
    groups = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    return (
        groups.reshape(x.shape) * weights["weight"][:, None, None] + weights["bias"][:, None, None]
    )


def apply_batch_norm_relu(x: Array, weights: Arrays) -> Array:
    """Normalise x, whose first axis is its channels, by the stored statistics. Then ReLU."""
    scale = weights["weight"] / np.sqrt(weights["running_var"] + 1e-5)
    return np.maximum((x.T - weights["running_mean"]) * scale + weights["bias"], 0).T


def apply_lstm(inputs: Array, weights: Arrays) -> Array:
    """Return the outputs for (frames, features), from a state of zeros."""
    hidden = np.zeros(weights["weight_hh_l0"].shape[1], np.float32)
    cell = hidden
    outputs = []
    for x in inputs:
        gates = weights["weight_ih_l0"] @ x + weights["weight_hh_l0"] @ hidden
        gates += weights["bias_ih_l0"] + weights["bias_hh_l0"]
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4)
        cell = apply_sigmoid(forget_gate) * cell + apply_sigmoid(input_gate) * np.tanh(candidate)
        hidden = apply_sigmoid(output_gate) * np.tanh(cell)
        outputs.append(hidden)
    return np.stack(outputs)


# UD-ASD


def apply_attention(x: Array, weights: Arrays, settings: Config) -> Array:
    normalised = apply_group_norm(x, select_prefix(weights, "norm"), settings["groups"])
    pixels = normalised.reshape(len(x), -1).T
    qkv = apply_linear(pixels, select_prefix(weights, "qkv"))
    q, k, v = qkv.reshape(len(pixels), 3, settings["heads"], -1).transpose(1, 2, 0, 3)
    logits = q @ k.mT / math.sqrt(q.shape[-1])
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    attended = exponentials / exponentials.sum(-1, keepdims=True) @ v
    attended = attended.transpose(1, 0, 2).reshape(pixels.shape)
    return x + apply_linear(attended, select_prefix(weights, "out")).T.reshape(x.shape)


def resize(x: Array, resample: str | None, settings: Config) -> Array:
    rows, columns = (min(size, 2) for size in settings["kernel"])
    if resample == "down":
        return x.reshape(len(x), x.shape[1] // rows, rows, -1, columns).mean((2, 4))
    return x.repeat(rows, 1).repeat(columns, 2) if resample == "up" else x


def apply_block(
    x: Array, embedding: Array, weights: Arrays, settings: Config, resample: str | None
) -> Array:
    h = apply_silu(apply_group_norm(x, select_prefix(weights, "norm1"), settings["groups"]))
    h = apply_convolution(resize(h, resample, settings), select_prefix(weights, "conv1"))
    scale, shift = apply_linear(embedding, select_prefix(weights, "steer")).reshape(2, -1, 1, 1)
    h = apply_group_norm(h, select_prefix(weights, "norm2"), settings["groups"])
    h = apply_convolution(apply_silu(h * (1 + scale) + shift), select_prefix(weights, "conv2"))
    skip = resize(x, resample, settings)
    if skip_weights := select_prefix(weights, "skip"):
        skip = apply_convolution(skip, skip_weights)
    attention_weights = select_prefix(weights, "attention")
    return apply_attention(h + skip, attention_weights, settings) if attention_weights else h + skip


def fold_patches(x: Array, settings: Config) -> Array:
    """Turn (2, bands, frames) into (2 * patch size, rows, columns)."""
    height, width = settings["patch"]
    if settings["kernel"][1] == 1:
        x = np.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % width)), "wrap")
    else:
        multiple = width * 2 ** (len(settings["widths"]) - 1)
        x = np.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % multiple)), "edge")
    x = x.reshape(2, x.shape[1] // height, height, -1, width).transpose(0, 2, 4, 1, 3)
    return x.reshape(-1, *x.shape[3:])


def predict_noise(
    x_t: Array, t: int, slot: int, weights: Arrays, settings: Config, trace: Trace
) -> Array:
    """Return the UNet's output for x_t, (bands, frames)."""
    half_size = settings["widths"][0] // 2
    angles = t * 10_000 ** -(np.arange(half_size, dtype=np.float32) / half_size)
    time = np.concatenate([np.cos(angles), np.sin(angles)])
    time = apply_silu(apply_linear(time, select_prefix(weights, "unet.time.0")))
    time = trace.record("time_embedding", apply_linear(time, select_prefix(weights, "unet.time.2")))
    condition = weights["projector.table.weight"][slot]
    embedding = apply_silu(time + condition)

    band_values = apply_linear(condition, select_prefix(weights, "projector.to_bands"))
    h = fold_patches(np.stack([x_t, np.broadcast_to(band_values[:, None], x_t.shape)]), settings)
    h = trace.record("unet.first", apply_convolution(h, select_prefix(weights, "unet.first")))
    skips = [h]
    level_count = len(settings["widths"])
    paths: dict[str, list[str | None]] = {
        "down": ([*[None] * settings["blocks"], "down"] * level_count)[:-1],
        "middle": [None, None],
        "up": ([*[None] * (settings["blocks"] + 1), "up"] * level_count)[:-1],
    }
    for path, resamples in paths.items():
        for index, resample in enumerate(resamples):
            if path == "up" and resample is None:
                h = np.concatenate([h, skips.pop()])
            name = f"unet.{path}.{index}"
            h = apply_block(h, embedding, select_prefix(weights, name), settings, resample)
            h = trace.record(name, h)
            if path == "down":
                skips.append(h)
    h = apply_silu(apply_group_norm(h, select_prefix(weights, "unet.last.0"), settings["groups"]))
    h = apply_convolution(h, select_prefix(weights, "unet.last.2"))
    h = h.reshape(*settings["patch"], *h.shape[1:]).transpose(2, 0, 3, 1)
    return h.reshape(len(x_t), -1)[:, : x_t.shape[1]]


def compute_diffusion_residual(
    x_0: Array, noise: Array, slot: int, weights: Arrays, settings: Config, trace: Trace
) -> Array:
    """Return x_0 minus its reconstruction by DDIM."""
    alpha_bar = np.cumprod(1 - np.append(0, np.linspace(1e-4, 0.02, 1000)))
    step_count = min(settings["ddim_steps"], settings["level"])
    x = x_0
    for step in range(step_count):
        t = settings["level"] * (step_count - step) // step_count
        signal_scale = math.sqrt(alpha_bar[t])
        noise_scale = math.sqrt(1 - alpha_bar[t])
        x_t = trace.record(f"step.{step}.noisy", signal_scale * x + noise_scale * noise)
        noise = predict_noise(x_t, t, slot, weights, settings, trace)
        noise = trace.record(f"step.{step}.predicted_noise", noise)
        x = (x_t - noise_scale * noise) / signal_scale
    return x_0 - x


# The autoencoders. Each function takes one patch, (bands, frames), or one code.

CONVOLUTION_STRIDES = ((2, 1), (2, 1), (2, 2), (2, 2), (2, 2))


def encode_patch(patch: Array, weights: Arrays, model: str) -> Array:
    """Return a patch's code, before conditioning."""
    if model == "idclstm":
        h = patch.T
        for index in range(3):
            h = apply_lstm(h, select_prefix(weights, f"read.{index}"))
        return h[-1]
    h = patch[None] if model == "idccae" else patch.flatten()
    for index, stride in enumerate(CONVOLUTION_STRIDES):
        layer = select_prefix(weights, f"encoder.{3 * index + 1}")
        h = apply_convolution(h, layer, stride) if model == "idccae" else apply_linear(h, layer)
        h = apply_batch_norm_relu(h, select_prefix(weights, f"encoder.{3 * index + 2}"))
    if model == "idccae":
        return correlate(h, weights["encoder.16.weight"]).flatten() + weights["encoder.16.bias"]
    return h


def decode_patch(code: Array, weights: Arrays, model: str, band_count: int) -> Array:
    """Return the patch that a conditioned code stands for."""
    if model == "idclstm":
        h = np.tile(code, (32, 1))
        for index in range(3):
            h = apply_lstm(h, select_prefix(weights, f"write.{index}"))
        return apply_linear(h, select_prefix(weights, "to_bands")).T
    if model == "ae":
        h = code
        for index in range(4):
            h = apply_linear(h, select_prefix(weights, f"decoder.{3 * index}"))
            h = apply_batch_norm_relu(h, select_prefix(weights, f"decoder.{3 * index + 1}"))
        return apply_linear(h, select_prefix(weights, "decoder.12")).reshape(band_count, -1)
    h = apply_linear(code, select_prefix(weights, "decoder.0")).reshape(-1, band_count // 32, 4)
    for index, stride in enumerate(reversed(CONVOLUTION_STRIDES)):
        layer = select_prefix(weights, f"decoder.{3 * index + 2}")
        h = apply_transposed_convolution(h, layer, stride)
        if index < 4:
            h = apply_batch_norm_relu(h, select_prefix(weights, f"decoder.{3 * index + 3}"))
    return h[0]


def compute_autoencoder_residual(
    x: Array, slot: int, weights: Arrays, settings: Config, trace: Trace
) -> Array:
    """Return the errors of all patches of x, concatenated along time."""
    model = settings["model"]
    frame_count = 5 if model == "ae" else 32
    x = np.pad(x, ((0, 0), (0, max(frame_count - x.shape[1], 0))), "edge")
    patches = sliding_window_view(x, frame_count, axis=1).transpose(1, 0, 2)[:: settings["stride"]]
    codes = trace.record("code", np.stack([encode_patch(p, weights, model) for p in patches]))
    if settings["conditioned"]:
        gate = apply_sigmoid(weights["gate.weight"][:, slot] + weights["gate.bias"])
        codes = codes * gate + weights["offset.weight"][:, slot] + weights["offset.bias"]
    reconstructions = np.stack([decode_patch(code, weights, model, len(x)) for code in codes])
    return np.concatenate(patches - reconstructions, axis=1)


# Pooling. Each function takes (bands, frames).


def group_bands(x: Array, group_count: int = 32) -> Array:
    return x.reshape(group_count, -1, x.shape[1]).mean(1)


def pool_peak(x: Array) -> Array:
    return np.sort(group_bands(x))[:, -8:].mean(1)


def pool_change(x: Array) -> Array:
    return np.log(np.diff(group_bands(x)).std(1, ddof=1) + 1e-6)


def pool_modulation(x: Array) -> Array:
    size = min(128, x.shape[1])
    segments = sliding_window_view(group_bands(x, 8), size, axis=1)[:, :: size // 2]
    segments = (segments - segments.mean(2, keepdims=True)) * build_hann_window(size)
    power = (np.abs(np.fft.rfft(segments, 128)) ** 2).mean(1)
    spectrum = power[:, 1:].reshape(8, 16, 4).mean(2)
    return np.concatenate([np.log(spectrum + 1e-8).flatten(), 6 * pool_change(x)])


def pool_whistle(x: Array) -> Array:
    smoothed = sliding_window_view(x, min(32, x.shape[1]), axis=1)[:, ::8].mean(2)
    rise = smoothed - np.quantile(smoothed, 0.25, axis=1, keepdims=True)
    padded = np.pad(rise, ((3, 3), (0, 0)), "edge")
    prominence = (rise - np.maximum(padded[:-6], padded[6:])).max(1)
    return np.maximum(16 * prominence - 18, 0).reshape(32, -1).max(1)


def pool_flux(x: Array) -> Array:
    return np.log(np.abs(np.diff(x)).mean(1) + 1e-6)


def pool_tone(x: Array) -> Array:
    return np.concatenate([50 * pool_flux(x), 8 * pool_whistle(x)])


def pool(x: Array, residual: Array, spread: float, settings: Config) -> Array:
    """Return all poolings, concatenated."""
    if settings["scorer"] in ("l1", "l2"):
        return (np.abs(residual) ** int(settings["scorer"][1])).mean().reshape(1)
    poolings = {
        "mean": lambda: residual.mean(1),
        "low_mean": lambda: residual[: len(residual) // 2].mean(1),
        "high_mean": lambda: residual[len(residual) // 2 :].mean(1),
        "low_deficit": lambda: np.minimum(residual[: len(residual) // 2].mean(1), 0),
        "peak": lambda: pool_peak(residual),
        "change": lambda: pool_change(residual),
        "input_high_mean": lambda: x[len(x) // 2 :].mean(1),
        "input_peak": lambda: pool_peak(x),
        "modulation": lambda: pool_modulation(x),
        "whistle": lambda: pool_whistle(x * spread / 16),
        "tone": lambda: pool_tone(x * spread / 16),
        "min_flux": lambda: pool_flux(x).min(keepdims=True),
    }
    return np.concatenate([poolings[name]() for name in settings["pooling"]])


# Scores and thresholds


def compute_distances(pooled: Array, scorer: Arrays, neighbour_count: int, trace: Trace) -> Array:
    """Return each pooling's nearest-neighbour distance, the mixture's score, or the error."""
    if "factors" in scorer:
        whitened = np.linalg.solve(scorer["factors"], (pooled - scorer["means"])[:, :, None])
        half_log_determinants = np.log(np.diagonal(scorer["factors"], axis1=1, axis2=2)).sum(1)
        log_peaks = np.log(scorer["weights"]) - half_log_determinants
        log_peaks -= len(pooled) * math.log(2 * math.pi) / 2
        log_likelihood = np.logaddexp.reduce(log_peaks - (whitened**2).sum((1, 2)) / 2)
        trace.record("log_likelihood", log_likelihood)
        return np.atleast_1d(np.logaddexp.reduce(log_peaks) - log_likelihood)
    if "balance" in scorer:
        return pooled
    distances = []
    for number in range(len(scorer["baselines"])):
        index = select_prefix(scorer, f"index.{number}")
        vector, pooled = np.split(pooled, [len(index["mean"])])
        whitened = (vector - index["mean"]) @ index["whitening"]
        relative = np.linalg.norm(index["examples"] - whitened, axis=1) / index["radii"]
        distances.append(np.sort(relative)[:neighbour_count].mean())
    return np.stack(distances)


def fit_tail(calibration: Array) -> tuple[int, float, float, float]:
    """Return the tail's number of scores, start, probability and summed excess."""
    count = min(max(len(calibration) // 4, 3), len(calibration) - 1)
    start = float(calibration[count])
    excess = max(float((calibration[:count] - start).sum()), 1e-12)
    return count, start, (count + 1) / (len(calibration) + 1), excess


def compute_threshold(calibration: Array, rate: float) -> float:
    """Return the score that normal sound exceeds with probability rate."""
    count, start, tail_rate, excess = fit_tail(calibration)
    if rate > tail_rate:
        return min(float(np.quantile(calibration, 1 - rate)), start)
    return float(start + excess * ((tail_rate / rate) ** (1 / count) - 1))


def compute_z_score(calibration: Array, score: float, constants: Config) -> float:
    """Return the z-score of a window's score among normal windows."""
    count, start, tail_rate, excess = fit_tail(calibration)
    p_value = (int((calibration >= score).sum()) + 0.5) / (len(calibration) + 1)
    if score > start:
        p_value = tail_rate * (1 + (score - start) / excess) ** -count
    return float(min(-NormalDist().inv_cdf(max(p_value, 1e-12)), constants["max_z_score"]))


# Evidence over time


def update_cusum(cusum: float, z_score: float, weight: float, constants: Config) -> float:
    clipped = min(max(z_score, -constants["cusum_clip"]), constants["cusum_clip"])
    return float(max(cusum + weight * (clipped - constants["cusum_drift"]), 0))


def run_alarm(z_scores: Array, scorer: Config, hop: float, constants: Config) -> list[bool]:
    """Return the alarm's state after each window. Windows end hop seconds apart."""
    new_seconds = min(hop, scorer["seconds"])
    required_seconds = max(scorer["seconds"] + 1, constants["min_strong_seconds"]) + hop
    is_raised = False
    raise_cusum = 0.0
    clear_cusum = 0.0
    strong_seconds = 0.0
    sums: Array = np.zeros(3)  # of weights, weighted z-scores, and weighted squares
    fault_sums = sums
    states = []
    for z_score in map(float, z_scores):
        powers = z_score ** np.arange(3)
        if not is_raised:
            weight = new_seconds / scorer["correlation_seconds"]
            raise_cusum = update_cusum(raise_cusum, z_score, weight, constants)
            strong_seconds = strong_seconds + hop if z_score > constants["strong_z_score"] else 0
            is_strong = strong_seconds >= required_seconds - 1e-6
            is_raised = is_strong or raise_cusum > constants["cusum_limit"]
            sums = powers if is_strong else powers + (constants["cusum_clip"] / 2) ** np.arange(3)
            fault_sums = sums
            clear_cusum = 0.0
        else:
            weight = new_seconds / constants["min_correlation_seconds"]
            mean = fault_sums[1] / fault_sums[0]
            variance = max(fault_sums[2] / fault_sums[0] - mean**2, 1)
            clear_cusum = max(clear_cusum + weight * mean * (mean / 2 - z_score) / variance, 0)
            sums = sums + weight * powers
            if clear_cusum == 0:
                fault_sums = sums
            elif clear_cusum > constants["clear_limit"]:
                is_raised = False
                strong_seconds = 0.0
                raise_cusum = constants["cusum_limit"] / 2
        states.append(is_raised)
    return states


class Port:
    """Scores windows of one machine and one length, from an export."""

    def __init__(self, export: Path, name: str, seconds: float) -> None:
        model = json.loads((export / "model.json").read_text())
        with np.load(export / "weights.npz") as archive:
            weights = dict(archive)
        self.settings = model["settings"]
        self.constants = model["constants"]
        number = [machine["name"] for machine in model["machines"]].index(name)
        self.machine = model["machines"][number]
        self.centre = weights[f"machine.{number}.centre"]
        self.network = select_prefix(weights, f"network.{self.machine['network']}")
        index = np.argmin([abs(entry["seconds"] - seconds) for entry in self.machine["scorers"]])
        self.scorer_entry = self.machine["scorers"][index]
        self.scorer = select_prefix(weights, f"machine.{number}.scorer.{index}")

    def score_window(self, samples: Array, trace: Trace, noise: Array = 0.0) -> float:
        """Return the score of one window of 16 kHz samples."""
        settings = self.settings
        log_mel = compute_log_mel(samples, settings, trace)
        level = trace.record("level", 10 * np.log10((10 ** (log_mel / 10)).mean()))
        gain = float(level) - self.machine["level"]
        compensation = min(max(gain, -settings["gain_db"]), settings["gain_db"])
        x = trace.record(
            "rescaled", (log_mel - compensation - self.centre) / self.machine["spread"]
        )

        residual = x
        slot = self.machine["slot"]
        if settings["model"] == "udasd":
            residual = compute_diffusion_residual(x, noise, slot, self.network, settings, trace)
        elif settings["model"] != "spectrum":
            residual = compute_autoencoder_residual(x, slot, self.network, settings, trace)
        residual = trace.record("residual", residual)
        pooled = pool(x, residual, self.machine["spread"], settings)
        pooled = trace.record("pooled", pooled * self.scorer.get("balance", 1))
        return self.score_pooled(pooled, float(level), trace)

    def score_pooled(self, pooled: Array, level: float, trace: Trace) -> float:
        """Return the score of a window, from its pooled vector and its level in dB."""
        distances = compute_distances(pooled, self.scorer, self.constants["neighbour_count"], trace)
        distances = trace.record("distances", distances)
        standardised = (distances - self.scorer["baselines"]) / self.scorer["deviations"]
        score = float(np.logaddexp.reduce(2 * standardised) / 2)
        excess_db = level - self.machine["level"] - self.machine["level_range"][1]
        if excess_db > 0:
            limit = compute_threshold(self.scorer["calibration"], self.constants["limit_rate"])
            score = max(score, limit + excess_db)
        score = float(trace.record("score", score))
        trace.record("decision", float(score > self.scorer_entry["threshold"]))
        return score

    def judge_recording(self, scores: Array) -> tuple[float, float]:
        """Return the score and the threshold of a recording, from its adjacent windows' scores."""
        calibration = self.scorer["calibration"]
        correction = self.constants["window_rate_margin"] * len(scores)
        rate = self.settings["false_alarm_rate"] / correction
        threshold = compute_threshold(calibration, rate)
        weight = self.scorer_entry["seconds"] / self.scorer_entry["correlation_seconds"]
        cusum = 0.0
        peak = 0.0
        for score in scores:
            z_score = compute_z_score(calibration, float(score), self.constants)
            cusum = update_cusum(cusum, z_score, weight, self.constants)
            peak = max(peak, cusum)
        growth = math.log(max(weight * len(scores) / 60, 1)) / (2 * self.constants["cusum_drift"])
        excess = peak - self.constants["cusum_limit"] - growth
        highest = float(max(scores))
        return max(highest, threshold + excess) if excess > 0 else highest, threshold

    def trace_sequence(self, scores: Array, hop: float, trace: Trace) -> None:
        """Record the stages of the test case that starts from window scores."""
        calibration = self.scorer["calibration"]
        z_scores = [compute_z_score(calibration, float(s), self.constants) for s in scores]
        z_array = trace.record("z_scores", np.array(z_scores))
        states = run_alarm(z_array, self.scorer_entry, hop, self.constants)
        trace.record("alarm", np.array(states, np.float32))
        trace.record("recording", np.array(self.judge_recording(scores[-350:-150])))


def run_cases(export: Path, isolated: bool = False) -> Arrays:
    """Return the output of every stage of every test case, by its name in stages.npz."""
    model = json.loads((export / "model.json").read_text())
    with np.load(export / "stages.npz") as archive:
        expected = dict(archive)
    outputs: Arrays = {}
    for case in model["cases"]:
        prefix = case["prefix"]
        given = select_prefix(expected, prefix[:-1]) if prefix else expected
        port = Port(export, case["machine"], case["seconds"])
        trace = Trace(given if isolated else None)
        if case["input"] == "samples":
            port.score_window(given["samples"], trace, given.get("noise", 0.0))
        elif case["input"] == "pooled":
            port.score_pooled(given["pooled"], given["level"].item(), trace)
        else:
            port.trace_sequence(given["window_scores"], model["hop_seconds"], trace)
        outputs |= {prefix + name: value for name, value in trace.stages.items()}
    return outputs


if __name__ == "__main__":
    np.savez(sys.argv[2], **run_cases(Path(sys.argv[1]), "--isolated" in sys.argv[3:]))
