"""Helpers that several test files share."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from pipeline.console import run_command

ROOT = Path(__file__).resolve().parents[1]
REAL_DATA = ROOT.parent / "shared" / "data" / "real"
RATE = 16_000
SMALL_OPTIONS = ["--set", "lengths=1,2", "batch=4", "--device", "cpu"]
MACHINE_HZ = {"fan/id_00": 400, "fan/id_02": 700, "pump/id_00": 1500}
FAN = "fan/id_00"

requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def generate_hum(hz=400, seconds=2.0, seed=0, whine=0.0):
    """Return a toy machine: two harmonics in noise. Its fault is a whine at 3 kHz."""
    rng = np.random.default_rng([seed, hz])
    t = np.arange(round(seconds * RATE)) / RATE
    tones = sum(np.sin(2 * np.pi * k * hz * t + rng.uniform(0, 7)) / k for k in (1, 2))
    samples = 0.05 * tones + rng.normal(0, 0.02, len(t)) + whine * np.sin(2 * np.pi * 3000 * t)
    return samples.astype(np.float32)


def write_audio(path, samples, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def write_clips(directory, count, prefix="", first_seed=0, **hum_options):
    for index in range(count):
        samples = generate_hum(seed=first_seed + index, **hum_options)
        write_audio(directory / f"{prefix}{index:02}.wav", samples)
    return directory


def write_dataset(root, machines=MACHINE_HZ, train_count=20, test_count=3):
    for name, hz in machines.items():
        machine_type, unit = name.split("/")
        directory = root / machine_type
        write_clips(directory / "train", train_count, f"normal_{unit}_000000", hz=hz)
        write_clips(directory / "test", test_count, f"normal_{unit}_000000", 100, hz=hz)
        write_clips(
            directory / "test", test_count, f"anomaly_{unit}_000000", 200, hz=hz, whine=0.03
        )
    return root


def transcode(source, target, *options):
    subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", source, *options, target], check=True)
    return target


def run_main(script, *arguments):
    """Run a command in this process, and return its exit status."""
    return run_command(lambda: script.main([str(argument) for argument in arguments]))


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, **{"capture_output": True, "cwd": ROOT, "timeout": 300} | options
    )


def read_scores(directory):
    with (directory / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_refused(capsys, status, *phrases):
    """Assert that a command ended with status 2 and one line that holds these phrases."""
    lines = capsys.readouterr().err.splitlines()
    assert status == 2 and len(lines) == 1, (status, lines)
    assert all(str(phrase) in lines[0] for phrase in phrases), lines[0]
