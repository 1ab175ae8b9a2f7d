import json
import types
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import RATE, ROOT, assert_refused, generate_hum, run_main, run_python

from porting import check, export, numpy_port
from train import train_detector

# Each is a fragment of the port's source, a plausible wrong version, and the stage that must fail.
MISTAKES = [
    ("dtype=np.float32) / size)", "dtype=np.float32) / (size - 1))", "frames"),
    ("np.fft.rfft(frames)) ** 2", "np.fft.rfft(frames))", "spectrum"),
    ("np.fft.rfft(frames))", "np.fft.rfft(frames, norm='ortho'))", "spectrum"),
    ("2 / (triple[2] - triple[0])", "1", "log_mel"),
    ('settings["low_hz"]', "0", "log_mel"),
    ("spectrum.T, 1e-10)", "spectrum.T, 1e-30)", "log_mel"),
    ("10 * np.log10((10 ** (log_mel / 10)).mean())", "log_mel.mean()", "level"),
    ('min(max(gain, -settings["gain_db"]), settings["gain_db"])', "gain", "rescaled"),
    ('weights[f"machine.{number}.centre"]', 'weights["machine.0.centre"]', "rescaled"),
    (
        "np.append(0, np.linspace(1e-4, 0.02, 1000))",
        "np.linspace(1e-4, 0.03, 1000)",
        "step.0.noisy",
    ),
    ("[np.cos(angles), np.sin(angles)]", "[np.sin(angles), np.cos(angles)]", "time_embedding"),
    ('slot = self.machine["slot"]', "slot = 0", "unet.first"),
    ('"wrap"', '"edge"', "unet.first"),
    ("h * (1 + scale) + shift", "h * scale + shift", "unet.down.0"),
    (".mean((2, 4))", ".max((2, 4))", "unet.down.0"),
    (" / math.sqrt(q.shape[-1])", "", "unet.middle.0"),
    ("[h, skips.pop()]", "[skips.pop(), h]", "unet.up.0"),
    ("return x_0 - x", "return x - x_0", "residual"),
    ("np.minimum(residual[", "np.maximum(residual[", "pooled"),
    ("ddof=1", "ddof=0", "pooled"),
    (".min(keepdims=True)", ".max(keepdims=True)", "pooled"),
    ("[:, -8:]", "[:, -7:]", "pooled"),
    ("16 * prominence - 18", "16 * prominence - 20", "pooled"),
    (" * build_hann_window(size)", "", "pooled"),
    ('abs(entry["seconds"] - seconds)', 'entry["seconds"]', "distances"),
    (' / index["radii"]', "", "distances"),
    ("np.logaddexp.reduce(2 * standardised) / 2", "standardised.max()", "score"),
    ("if excess_db > 0:", "if False:", "score"),
    ('score > self.scorer_entry["threshold"]', "True", "decision"),
    ("** -count", "** -1", "z_scores"),
    ('constants["min_strong_seconds"]) + hop', 'constants["min_strong_seconds"])', "alarm"),
    (" / correction", "", "recording"),
]


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert run_main(export, run, "--out", directory) == 0
    return directory


@pytest.mark.parametrize("options", [[], ["--isolated"]])
def test_numpy_port_matches_every_stage_without_torch(exported, options):
    outputs = exported / "mine.npz"
    process = run_python("-X", "importtime", "porting/numpy_port.py", exported, outputs, *options)
    assert process.returncode == 0 and b"torch" not in process.stderr
    assert (
        run_python("porting/check.py", exported, outputs).stdout.strip() == b"every stage matches"
    )
    assert np.load(outputs)["residual"].dtype == np.float32


@pytest.mark.parametrize(("correct", "wrong", "stage"), MISTAKES)
def test_find_divergence_names_the_stage_of_each_mistake(exported, correct, wrong, stage):
    source = (ROOT / "porting/numpy_port.py").read_text("utf-8")
    assert correct in source
    port = types.ModuleType("port")
    exec(source.replace(correct, wrong), vars(port))
    name = check.find_divergence(exported, port.run_cases(exported)).partition(":")[0]
    assert name == stage or name.endswith(f".{stage}")


def test_find_divergence_checks_one_stage_alone(exported):
    outputs = {name: a for name, a in np.load(exported / "stages.npz").items() if "log_mel" in name}
    assert check.find_divergence(exported, outputs, ["log_mel"]) is None
    assert check.find_divergence(exported, outputs) == "frames: missing"


def test_export_takes_both_branches_of_each_decision(exported):
    stages = np.load(exported / "stages.npz")
    assert {stages[name].item() for name in stages if name.endswith("decision")} == {0, 1}
    assert np.abs(np.diff(stages["case.5.alarm"])).sum() == 4
    assert stages["case.2.log_mel"].min() == -100


def test_export_of_one_machine_is_small_and_gives_the_products_scores(run, detector, tmp_path):
    assert run_main(export, run, "--out", tmp_path, "--machine", "pump/id_00", "--seconds", 2) == 0
    weights = load_file(tmp_path / "weights.safetensors")
    assert {array.dtype for array in weights.values()} == {np.dtype("float32")}
    assert (tmp_path / "weights.safetensors").stat().st_size < 3e6
    with zipfile.ZipFile(tmp_path / "weights.npz") as archive:
        assert max(member.extract_version for member in archive.infolist()) < 45  # no ZIP64
    assert len(json.loads((tmp_path / "model.json").read_text())["machines"]) == 1
    port = numpy_port.Port(tmp_path, "pump/id_00", 2)
    for whine in (0, 0.01):
        samples = generate_hum(1500, seed=50, whine=whine)
        expected = detector.judge(samples, RATE, "pump/id_00").score
        assert port.score_window(samples, numpy_port.Trace()) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        dict(add_noise=True, ddim_steps=3, blocks=1, widths=(16, 32), patch=(2, 8), kernel=(3, 3)),
        dict(
            rescale="range",
            components=2,
            shrinkage=0.4,
            pooling=("mean", "peak", "change", "whistle"),
        ),
        dict(scorer="l1"),
        dict(model="spectrum"),
        dict(model="idccae"),
        dict(model="idclstm"),
        dict(model="ae"),
    ],
)
def test_numpy_port_matches_other_models_and_scorers(data, tmp_path, changes):
    train_detector(data / "fan", tmp_path, steps=5, batch=4, lengths=(2.0,), **changes)
    assert run_main(export, tmp_path, "--out", tmp_path) == 0
    assert check.find_divergence(tmp_path, numpy_port.run_cases(tmp_path)) is None


def test_export_refuses_an_unknown_length(run, tmp_path, capsys):
    assert_refused(capsys, run_main(export, run, "--out", tmp_path, "--seconds", 9), "scorers for")
