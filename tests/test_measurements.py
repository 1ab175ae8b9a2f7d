"""The commands that measure accuracy."""

import numpy as np
import pytest
from support import FAN, RATE, generate_hum, run_main, write_dataset

from evaluate import judge_clips
from experiments import accuracy, retraining, selection, stress
from pipeline.layouts import find_clips


def parse_rows(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0]: row[1:] for row in rows if row}


def test_accuracy_prints_a_row_for_each_set_and_model(data, tmp_path, capsys):
    assert run_main(accuracy, data / "pump", "--models", "spectrum", "--out", tmp_path) == 0
    assert "| pump | spectrum | 100.0 |" in capsys.readouterr().out


def test_select_candidate_ignores_the_left_out_set():
    other = selection.DEFAULT._replace(level=60)
    aucs = {
        "a": {selection.DEFAULT: 50, other: 99},
        "b": {selection.DEFAULT: 80, other: 70},
        "c": {selection.DEFAULT: 80, other: 85},
    }
    chosen = [selection.select_candidate(aucs, name) for name in aucs]
    assert chosen == [selection.DEFAULT, other, other]
    left_out_table, _ = selection.format_tables(aucs).split("\n\n")
    assert parse_rows(left_out_table)["b"] == [str(other), "70.0", "80.0"]


def test_evaluate_candidates_agrees_with_the_detector_on_the_default(run, detector, tmp_path):
    data = write_dataset(tmp_path, {FAN: 400}, test_count=8)
    for path in sorted(data.glob("fan/test/normal*"))[:4]:  # so that the AUC depends on the scores
        path.rename(path.with_name(path.name.replace("normal_id_00_0", "anomaly_id_00_1")))
    aucs = selection.evaluate_candidates(run, data)
    results = list(judge_clips(detector, find_clips([data], test_only=True)[0]))
    normal, faulty = ([v.score for c, v in results if c.label == label] for label in (0, 1))
    assert aucs[selection.DEFAULT] == pytest.approx(100 * np.greater.outer(faulty, normal).mean())
    assert len(aucs) == 48 and len(set(aucs.values())) > 1


def test_measure_adapting_cures_a_changed_machine(run, tmp_path, capsys):
    data = write_dataset(tmp_path, {FAN: 430}, train_count=0, test_count=30)
    assert run_main(stress, run, data, "adapting") == 0
    rows = parse_rows(capsys.readouterr().out)
    assert float(rows["before"][1]) == 100 and float(rows["after"][1]) < 20


def test_insert_state_slows_one_stretch():
    original = generate_hum(hz=500, seconds=3)
    samples = original.copy()
    retraining.insert_state(samples, RATE, np.random.default_rng(0))
    (changed,) = np.nonzero(samples != original)
    assert changed[-1] - changed[0] + 1 == RATE
    assert np.abs(np.fft.rfft(samples[changed[0] :][:RATE])).argmax() == 400
