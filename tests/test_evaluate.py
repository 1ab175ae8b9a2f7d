import json
import os
import shutil

import pytest
from support import assert_refused, generate_hum, read_scores, run_main, write_audio, write_clips

import evaluate
from pipeline import files, plots
from pipeline.layouts import parse_path
from pipeline.reports import Result, escape_cell, format_submission
from pipeline.verdicts import Verdict


def run_evaluate(run, *paths, out):
    return run_main(evaluate, run, *paths, "--out", out, "--pictures", 0)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_main_writes_scores_metrics_submissions_and_pictures(run, data, tmp_path, capsys):
    assert run_main(evaluate, run, data, "--out", tmp_path, "--pictures", 2) == 0
    rows = read_scores(tmp_path)
    assert ",".join(rows[0]).startswith("path,machine,score,threshold,decision,label,status")
    assert len(rows) == 18
    assert json.loads((tmp_path / "metrics.json").read_text())["overall"]["auc"] == 1
    assert "| pump/id_00    | 100.0 |" in capsys.readouterr().out
    assert float(rows[0]["hz"]) == pytest.approx(3000, rel=0.03)
    lines = (tmp_path / "submission/anomaly_score_fan_id_00.csv").read_text().splitlines()
    assert lines[0] == f"anomaly_id_00_00000000.wav,{rows[0]['score']}" and len(lines) == 6
    assert [path.read_bytes()[1:4] for path in tmp_path.glob("pictures/*")] == [b"PNG"] * 2
    assert len(list(tmp_path.glob("trends/*.png"))) == 3


def test_main_explains_an_anomaly_and_exits_0(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plots, "find_spec", lambda _: None)
    path = write_audio(tmp_path / "x.wav", generate_hum(whine=0.05))
    assert run_main(evaluate, run, path, "--out", tmp_path) == 0
    output, errors = capsys.readouterr()
    assert "ANOMALY for fan/id_00 (inferred)" in output and "dB louder than usual near" in output
    assert "pip install matplotlib" in errors


def test_main_confines_a_bad_file_to_its_row_and_its_submission(run, data, tmp_path):
    test_directory = shutil.copytree(data / "fan/test", tmp_path / "fan/test")
    assert run_evaluate(run, test_directory, out=tmp_path) == 0
    (test_directory / "normal_id_00_00000001.wav").write_bytes(b"RIFF")
    assert run_evaluate(run, test_directory, out=tmp_path) == 2
    (bad_row,) = [row for row in read_scores(tmp_path) if row["status"] != "ok"]
    assert bad_row["score"] == bad_row["decision"] == "" and len(read_scores(tmp_path)) == 12
    assert [path.name for path in tmp_path.glob("submission/*")] == ["anomaly_score_fan_id_02.csv"]


def test_main_refuses_bad_input_in_one_line(run, tmp_path, capsys):
    foreign_path = write_audio(tmp_path / "mill/test/normal_id_00_00000000.wav", generate_hum())
    (tmp_path / "bad\n.wav").write_text("no sound")
    (tmp_path / "model.pt").write_text("no model")
    for arguments, phrase in [
        ((run, tmp_path / "absent"), "no such file"),
        ((run, tmp_path / "bad\n.wav"), "unreadable"),
        ((run, foreign_path), "unknown machine mill/id_00"),
        ((run, foreign_path, "--machine", "mill"), "unknown machine mill"),
        ((tmp_path, foreign_path), "damaged"),
        ((tmp_path / "mill", foreign_path), "no such file"),
    ]:
        assert_refused(capsys, run_main(evaluate, *arguments), phrase)


def test_main_keeps_training_clips_and_inferred_machines_out_of_the_metrics(run, data, tmp_path):
    unknown = write_clips(tmp_path / "mill", 3, "normal_id_00_000000", hz=1400)
    assert run_evaluate(run, data / "pump/test", out=tmp_path) == 0
    expected = (tmp_path / "metrics.json").read_text()
    assert run_evaluate(run, data / "pump/train", data / "pump/test", unknown, out=tmp_path) == 0
    assert (tmp_path / "metrics.json").read_text() == expected
    assert len(read_scores(tmp_path)) == 29


def test_main_keeps_names_as_text_and_inside_the_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "=1+1 $\\x$ 泵.wav", generate_hum(whine=0.05))
    assert run_main(evaluate, run, ".", "--out", "out") == 0
    assert read_scores(tmp_path / "out")[0]["path"] == "./=1+1 $\\x$ 泵.wav"
    assert [*map(escape_cell, ("@a", "007", "1-2", "a=b"))] == ["'@a", "'007", "'1-2", "a=b"]
    assert files.sanitise_file_name("../../x") == "_x"


def test_main_deletes_only_its_own_unedited_files(run, data, tmp_path):
    assert run_main(evaluate, run, data / "pump", "--out", tmp_path, "--pictures", 2) == 0
    edited_path, own_path = sorted(tmp_path.glob("pictures/*"))
    user_paths = [edited_path, tmp_path / "pictures/00007_holiday.png"]
    for path in user_paths:
        path.write_text("mine")
    assert run_evaluate(run, data / "fan", out=tmp_path) == 0
    assert [path.read_text() for path in user_paths] == ["mine"] * 2
    assert not own_path.exists()


@pytest.mark.parametrize("name", ["scores.csv", "submission/anomaly_score_pump_id_00.csv"])
def test_main_refuses_to_replace_a_users_file(run, data, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert_refused(capsys, run_evaluate(run, data / "pump", out=tmp_path), name, "--out")
    assert list(read_files(tmp_path).values()) == [b"mine"]


def test_main_keeps_the_last_evaluation_if_every_file_fails(run, data, tmp_path):
    assert run_evaluate(run, data / "pump", out=tmp_path) == 0
    (tmp_path / "bad.wav").write_text("no sound")
    expected = read_files(tmp_path)
    assert run_evaluate(run, tmp_path / "bad.wav", out=tmp_path) == 2
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("write_count", range(4))
def test_main_recovers_from_a_full_disk_at_any_write(run, data, tmp_path, monkeypatch, write_count):
    assert run_evaluate(run, data / "pump", out=tmp_path) == 0
    remaining_writes = iter(range(write_count))

    def fsync(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert run_evaluate(run, data / "fan", out=tmp_path) == 2
    assert len(read_scores(tmp_path)) == (6 if write_count < 2 else 12)
    assert run_evaluate(run, data / "fan", out=tmp_path) == 0


@pytest.mark.parametrize(
    ("path", "suffix"),
    [
        ("fan/target_test/section_03_target_test_0000.wav", "fan_section_03_target_test.csv"),
        ("fan/test/section_03_0000.wav", "fan_section_03_test.csv"),
    ],
)
def test_format_submission_gives_scores_and_decisions_without_labels(tmp_path, path, suffix):
    clip = parse_path(tmp_path / path)
    verdict = Verdict("fan/section_03", score=2.5, decision=True)
    assert format_submission([Result(clip, verdict)]) == {
        f"anomaly_score_{suffix}": f"{clip.path.name},2.5\n",
        f"decision_result_{suffix}": f"{clip.path.name},1\n",
    }
