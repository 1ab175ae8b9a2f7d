"""Edited code is named as such, and a defect in it keeps its traceback."""

import pytest
import torch
from support import SMALL_OPTIONS, assert_refused, run_main

import evaluate
import features
import monitor
import scoring
import train
import udasd
from detector import Detector


def edit_mel_scale(monkeypatch):
    monkeypatch.setattr(features, "BREAK_MEL", 14.0)
    monkeypatch.setattr(features, "build_mel_filterbank", features.build_mel_filterbank.__wrapped__)


def edit_schedule(monkeypatch):
    monkeypatch.setattr(udasd, "NUM_TIMESTEPS", 950)


def edit_conditioning(monkeypatch):
    forward = udasd.ConditionProjector.forward
    monkeypatch.setattr(udasd.ConditionProjector, "forward", lambda self, m: forward(self, m * 0))


def edit_pooling(monkeypatch):
    monkeypatch.setitem(scoring.POOLINGS, "mean", lambda x, residual: residual.abs().mean(-1))


def edit_scorer(monkeypatch):
    monkeypatch.setattr(scoring.Scorer, "fuse", lambda self, distances: distances.sum(1))


@pytest.mark.parametrize(
    ("edit", "stage"),
    [
        (edit_mel_scale, "log-Mel"),
        (edit_schedule, "noise schedule"),
        (edit_conditioning, "reconstruction"),
        (edit_pooling, "pooling mean"),
        (edit_scorer, "score"),
    ],
)
def test_load_names_the_edited_stage(run, data, tmp_path, monkeypatch, capsys, edit, stage):
    edit(monkeypatch)
    assert_refused(capsys, run_main(evaluate, run, data, "--out", tmp_path), stage)


def test_train_refits_after_an_edited_pooling(run, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(scoring.POOLINGS, "mean", lambda x, residual: residual[:, ::2].mean(-1))
    options = ("--from", run, "--out", tmp_path)
    assert_refused(capsys, run_main(train, data / "fan", *options), "add pump/id_00")
    assert run_main(train, data, *options) == 0
    assert run_main(evaluate, tmp_path, data) == 0


def test_load_tolerates_rounding_differences(run, monkeypatch):
    predict_noise = udasd.Diffusion.predict_noise

    def predict_rounded_noise(self, x_t, t, machine):
        return predict_noise(self, x_t.half().float(), t, machine).half().float()

    monkeypatch.setattr(udasd.Diffusion, "predict_noise", predict_rounded_noise)
    assert Detector.load(run).machines


@pytest.mark.parametrize("error_type", [ValueError, RuntimeError, KeyError, TypeError])
def test_every_command_raises_a_defect(run, data, tmp_path, monkeypatch, error_type):
    def forward(self, *inputs):
        raise error_type("a student's mistake")

    monkeypatch.setattr(udasd.UNet, "forward", forward)
    clip = min(data.glob("fan/test/*"))
    commands = [(train, data, "--out", tmp_path, *SMALL_OPTIONS), (evaluate, run, clip)]
    for command in [*commands, (monitor, run, clip)]:
        with pytest.raises(error_type, match="student"):
            run_main(*command)


def test_judge_raises_a_defect_in_the_features(detector, data, monkeypatch):
    def compute_power_spectrum(frames):
        raise ValueError("a student's mistake")

    monkeypatch.setattr(features, "compute_power_spectrum", compute_power_spectrum)
    with pytest.raises(ValueError, match="student"), torch.no_grad():
        detector.judge_all(sorted(data.glob("fan/test/*")))
