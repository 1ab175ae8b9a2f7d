"""A model.pt of any released format must open, and give the results that its own version gave."""

import json
import tarfile

import pytest
import torch
from support import RATE, ROOT, generate_hum

from detector import Detector
from pipeline.errors import InputError
from pipeline.model_file import FORMAT, deserialise, serialise

FIXTURES = ROOT / "tests" / "fixtures"
MODELS = ["udasd", "udasd_paper", "spectrum", "idccae", "idclstm", "ae"]


@pytest.fixture(scope="module")
def released_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for path in FIXTURES.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


def assert_same_results(detector, expected_results):
    for expected in expected_results:
        verdict = detector.judge(generate_hum(**expected["sound"]), RATE, expected["machine"])
        assert verdict.score == pytest.approx(expected["score"], rel=1e-4)
        assert verdict.threshold == pytest.approx(expected["threshold"], rel=1e-9)
        assert verdict.decision == expected["decision"]
        if expected["decision"]:
            kind, *values = expected["departure"]
            assert verdict.departure.kind == kind
            assert verdict.departure[1:] == pytest.approx(values, rel=1e-3)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("version", [1, 2])
def test_load_reproduces_each_released_format(released_models, tmp_path, version, model):
    expected_results = json.loads((FIXTURES / f"format_{version}.json").read_text())[model]
    detector = Detector.load(released_models / f"format_{version}" / model, "cpu")
    assert_same_results(detector, expected_results)
    detector.save(tmp_path)
    assert_same_results(Detector.load(tmp_path, "cpu"), expected_results)


def test_load_reproduces_format_3(released_models):
    expected_results = json.loads((FIXTURES / "format_3.json").read_text())["udasd"]
    assert_same_results(Detector.load(released_models / "format_3/udasd", "cpu"), expected_results)


def test_load_refuses_a_damaged_file_and_runs_no_code(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    original = (run / "model.pt").read_bytes()
    corrupted = original[:900_000] + bytes(1000) + original[901_000:]
    malicious = serialise({"format": 1, "settings": Payload()})
    for content in (malicious, b"", original[:5000], corrupted, serialise({"format": 1})):
        (tmp_path / "model.pt").write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            Detector.load(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_load_refuses_a_later_format_and_an_unknown_setting(run, tmp_path):
    content = deserialise(run / "model.pt")
    torch.save(content | {"format": FORMAT + 1}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="later"):
        Detector.load(tmp_path)
    content["settings"]["dropout"] = 0.1
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match="no setting dropout"):
        Detector.load(tmp_path)
