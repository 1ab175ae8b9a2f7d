"""Synthetic machines for the demo: a fan, a gearbox and a clicking valve, two units of each.

Speed, level and background differ from clip to clip. A faulty clip is scaled to the level of a
normal one, so that its level does not reveal it. Every signal is (samples,) and lasts 10 s.
"""

from pathlib import Path

import numpy as np
import soundfile
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, signal

from features import SAMPLE_RATE

type Signal = NDArray[np.float64]

FAULTS = {
    "fan": ("whine", "imbalance", "rub"),
    "gearbox": ("chipped_tooth", "wear", "bearing"),
    "valve": ("leak", "dull_click", "chatter"),
}
UNITS = ("id_00", "id_02")
TIMES = np.arange(10 * SAMPLE_RATE) / SAMPLE_RATE
FREQUENCIES = fft.rfftfreq(len(TIMES), 1 / SAMPLE_RATE)


def generate_noise(rng: Generator, magnitudes: Signal) -> Signal:
    """Return noise of unit variance, with these relative magnitudes at FREQUENCIES."""
    noise: Signal = fft.irfft(magnitudes * rng.standard_normal(2 * len(FREQUENCIES)).view(complex))
    return noise / noise.std()


def compute_resonance(hz: float, width_hz: float) -> Signal:
    """Return a Gaussian peak over FREQUENCIES."""
    return np.asarray(np.exp(-(((FREQUENCIES - hz) / width_hz) ** 2)))


def generate_shaft_angle(rng: Generator, shaft_hz: float) -> Signal:
    """Return the angle of a shaft whose speed drifts around shaft_hz."""
    drift = 0.003 * np.sin(rng.uniform(0.5, 2) * TIMES + rng.uniform(0, 7))
    return np.cumsum(2 * np.pi * shaft_hz * (rng.uniform(0.98, 1.02) + drift) / SAMPLE_RATE)


def generate_impacts(rng: Generator, times: Signal, hz: float, decay_seconds: float) -> Signal:
    """Return a resonance at hz that is struck at each of times."""
    impulses = np.zeros(len(TIMES))
    indices = (times[times < TIMES[-1]] * SAMPLE_RATE).astype(int)
    impulses[indices] = rng.uniform(0.85, 1.15, len(indices))
    t = TIMES[: int(6 * decay_seconds * SAMPLE_RATE)]
    carrier = np.sin(2 * np.pi * hz * t) + 0.5 * rng.standard_normal(len(t))
    impulse_response = np.exp(-t / decay_seconds) * carrier
    return np.asarray(signal.oaconvolve(impulses, impulse_response)[: len(TIMES)])


def generate_fan(rng: Generator, scale: float, fault: str, severity: float) -> Signal:
    """Return air noise and the harmonics of seven blades. scale multiplies the frequencies."""
    angle = generate_shaft_angle(rng, 24 * scale)
    magnitudes = 1 / (1 + FREQUENCIES / 400) + 0.2 * compute_resonance(1800 * scale, 700)
    sound = generate_noise(rng, magnitudes)
    if fault == "imbalance":
        sound *= 1 + severity * 0.4 * np.sin(angle)
    sound += sum(0.6 / harmonic * np.sin(7 * harmonic * angle) for harmonic in range(1, 6))
    if fault == "whine":
        sound += severity * 0.15 * np.sin(rng.uniform(100, 180) * angle)
    if fault == "rub":
        is_rubbing = np.sin(angle / 16) > 0.8
        sound += severity * 0.3 * generate_noise(rng, compute_resonance(4500, 1200)) * is_rubbing
    return sound


def generate_gearbox(rng: Generator, scale: float, fault: str, severity: float) -> Signal:
    """Return noise and the mesh harmonics of 31 teeth. scale multiplies the frequencies."""
    shaft_hz = 13 * scale
    angle = generate_shaft_angle(rng, shaft_hz)
    sound = 0.5 * generate_noise(rng, 1 / (1 + FREQUENCIES / 900))
    for harmonic in range(1, 7):
        amplitude = rng.uniform(0.8, 1.2) / harmonic
        sound += amplitude * np.sin(31 * harmonic * angle + 0.3 * np.sin(angle))
    if fault == "chipped_tooth":
        times = np.arange(0, 10, 1 / shaft_hz)
        sound += severity * 0.9 * generate_impacts(rng, times, 3200, 0.002)
    if fault == "wear":
        sound += severity * sum(0.1 * np.sin(31 * (order + 0.5) * angle) for order in range(2, 7))
    if fault == "bearing":
        times = np.arange(0, 10, 1 / (4.7 * shaft_hz))
        sound += severity * 0.7 * generate_impacts(rng, times, 5500, 0.001)
    return sound


def generate_valve(rng: Generator, scale: float, fault: str, severity: float) -> Signal:
    """Return a click on opening and one on closing. scale multiplies the frequencies."""
    opening_times = np.arange(rng.uniform(0, 1), 10, rng.uniform(0.95, 1.05) / scale)
    pitch = scale * rng.uniform(0.98, 1.02)
    if fault == "dull_click":
        pitch *= 1 - severity * 0.2
    sound = 0.4 * generate_noise(rng, 1 / (1 + FREQUENCIES / 200))
    sound += 5 * generate_impacts(rng, opening_times, 2600 * pitch, 0.008)
    sound += 3 * generate_impacts(rng, opening_times + 0.35, 4100 * pitch, 0.005)
    if fault == "leak":
        sound += severity * 0.08 * generate_noise(rng, compute_resonance(5500, 900))
    if fault == "chatter":
        for delay in (0.08, 0.15):
            bounces = generate_impacts(rng, opening_times + delay, 1500 * pitch, 0.006)
            sound += severity * 3.5 * bounces
    return sound


def generate_clip(
    machine_type: str, unit: str, rng: Generator, fault: str = "", severity: float = 1
) -> Signal:
    """Return one machine in background noise. severity scales its fault."""
    generate = {"fan": generate_fan, "gearbox": generate_gearbox, "valve": generate_valve}
    sound = generate[machine_type](rng, 1 + 0.2 * UNITS.index(unit), fault, severity)
    magnitudes = (1 + FREQUENCIES / 100) ** -rng.uniform(0.7, 1.1)
    magnitudes += 0.03 * compute_resonance(rng.uniform(0, 3e3), 500)
    background = generate_noise(rng, magnitudes)
    sound = sound / sound.std() + rng.uniform(0.3, 0.6) * background
    return np.asarray(sound / sound.std() * 0.02 * 10 ** (rng.uniform(-1, 1) / 20))


def write_dataset(
    directory: Path, train_count: int = 40, test_count: int = 12, severity: float = 1
) -> None:
    """Write each unit's normal training clips, and test_count normal and faulty test clips."""
    rng = np.random.default_rng(0)
    for machine_type, faults in FAULTS.items():
        for unit in UNITS:
            clips = [("train", "")] * train_count + [("test", "")] * test_count
            clips += [("test", faults[index % len(faults)]) for index in range(test_count)]
            for index, (split, fault) in enumerate(clips):
                name = f"normal_{unit}_{index:08}.wav"
                if fault:
                    name = f"anomaly_{unit}_{index:08}_{fault}.wav"
                path = directory / machine_type / split / name
                path.parent.mkdir(parents=True, exist_ok=True)
                samples = generate_clip(machine_type, unit, rng, fault, severity)
                soundfile.write(path, samples, SAMPLE_RATE)
