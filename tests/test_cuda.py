"""`make cuda-check`: train on the GPU, and compare its results with the CPU's."""

import pytest
import torch
from support import FAN, generate_hum, write_dataset

from detector import Detector
from features import log_mel
from presets import PRESETS
from train import train_detector

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("ddim_steps", [1, 12])
def test_compute_residual_matches_cpu(tmp_path, preset, ddim_steps):
    data = write_dataset(tmp_path / "data", {FAN: 400}, train_count=8)
    changes = dict(steps=40, batch=4, lengths=(2.0,), ddim_steps=ddim_steps, mixed_scoring=False)
    train_detector(data, tmp_path, preset=preset, device="cuda", **changes)
    residuals = []
    for device in ("cuda", "cpu"):
        detector = Detector.load(tmp_path, device)
        machine = detector.machines[FAN]
        spectrogram = log_mel(torch.from_numpy(generate_hum(seed=9)), detector.settings.features)
        x = detector.rescale(spectrogram[None], machine)
        residuals.append(detector.compute_residual(x, machine, detector.settings).cpu())
    torch.testing.assert_close(*residuals, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", PRESETS)
def test_judge_all_matches_cpu(data, tmp_path, model):
    train_detector(data, tmp_path, model=model, steps=40, device="cuda")
    paths = sorted(data.glob("*/test/*"))
    on_gpu = Detector.load(tmp_path, "cuda").judge_all(paths)
    on_cpu = Detector.load(tmp_path, "cpu").judge_all(paths)
    assert [v.score for v in on_gpu] == pytest.approx([v.score for v in on_cpu], rel=1e-3, abs=1e-3)
    assert [v.decision for v in on_gpu] == [v.decision for v in on_cpu]
