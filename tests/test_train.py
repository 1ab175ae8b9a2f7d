import re
import shutil

import numpy as np
import pytest
import torch
from scipy.signal import resample_poly
from support import (
    FAN,
    RATE,
    REAL_DATA,
    SMALL_OPTIONS,
    assert_refused,
    generate_hum,
    run_main,
    run_python,
    write_audio,
    write_clips,
    write_dataset,
)

import train
from detector import Detector
from evaluate import compute_auc, judge_clips
from pipeline import checkpoints
from pipeline.errors import InputError
from pipeline.layouts import find_clips
from pipeline.model_file import deserialise
from presets import PRESETS, Settings, flatten_settings
from train import train_detector

CONTROL = dict(model="spectrum", lengths=(2.0,))


def load_weights(run):
    return torch.cat([w.flatten() for w in deserialise(run / "model.pt")["networks"][0].values()])


def score_test_clips(run, data):
    verdicts = Detector.load(run).judge_all(sorted(data.glob("*/test/*")))
    return [verdict.score for verdict in verdicts]


def compute_flagged_rate(detector, transform=lambda x: x, **hum_options):
    clips = [transform(generate_hum(seed=seed, **hum_options)) for seed in range(500, 540)]
    return np.mean([detector.judge(clip, RATE).decision for clip in clips])


def test_train_detector_lowers_the_loss_on_normal_training_clips(detector):
    losses = detector.record["losses"]["all machines"]
    assert losses[-1] < 0.95 * losses[0]
    assert detector.record["clips"] == {FAN: 20, "fan/id_02": 20, "pump/id_00": 20}


def test_train_detector_takes_arrays_as_it_takes_files(tmp_path):
    clips = [generate_hum(seed=seed) for seed in range(8)]
    for index, clip in enumerate(clips):
        write_audio(tmp_path / f"mill/{index}.wav", clip, subtype="FLOAT")
    from_arrays = train_detector({"mill": clips}, rate=RATE, steps=3, lengths=(2.0,))
    from_files = train_detector(tmp_path / "mill", steps=3, lengths=(2.0,))
    assert from_arrays.judge(clips[0], RATE).score == from_files.judge(clips[0], RATE).score
    with pytest.raises(InputError, match="too few clips of mill"):
        train_detector({"mill": clips[:2]}, rate=RATE)
    with pytest.raises(InputError, match="unknown setting: colour"):
        train_detector({"mill": clips}, rate=RATE, colour="red")


def test_main_resumes_to_the_same_model(run, data, tmp_path, monkeypatch, capsys):
    arguments = (data, "--out", tmp_path, *SMALL_OPTIONS, "--steps", 60)
    save = checkpoints.Checkpoint.save

    def save_and_interrupt(self, state):
        save(self, state)
        raise KeyboardInterrupt

    user_paths = [tmp_path / "unfinished-12345678/notes.txt", tmp_path / "unfinished-work-1.pt"]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
        patch.setattr(checkpoints.Checkpoint, "save", save_and_interrupt)
        assert run_main(train, *arguments) == 130
    assert run_main(train, *arguments, "--seed", 1) == 2  # another job does not resume it
    assert run_main(train, *arguments) == 0
    assert "continuing from step 20" in capsys.readouterr().err
    assert load_weights(tmp_path).equal(load_weights(run))
    assert run_main(train, *arguments, "--seed", 1, "--overwrite") == 0
    assert not load_weights(tmp_path).equal(load_weights(run))
    assert {*tmp_path.rglob("*.*")} == {tmp_path / "model.pt", *user_paths}


def test_train_detector_keeps_both_of_two_concurrent_results(data, tmp_path, monkeypatch):
    def encode_after_another_training(self):
        (tmp_path / "model.pt").write_bytes(b"first")
        return b"second"

    monkeypatch.setattr(Detector, "encode", encode_after_another_training)
    with pytest.raises(InputError, match=r"this one is .*model_2\.pt"):
        train_detector(data / "pump", tmp_path, **CONTROL)
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"first", b"second"]


def test_train_detector_saves_the_ema_weights(data, tmp_path, monkeypatch):
    history = []
    step = torch.optim.AdamW.step

    def record_step(optimiser):
        embeddings = optimiser.param_groups[0]["params"][0]
        if not history:
            history.append(embeddings.detach().clone())
        step(optimiser)
        history.append(embeddings.detach().clone())

    monkeypatch.setattr(torch.optim.AdamW, "step", record_step)
    train_detector(
        data / "pump", tmp_path, steps=12, batch=2, ema=0.5, cosine=False, lengths=(2.0,)
    )
    expected = history[0]
    for index, weights in enumerate(history[1:]):
        decay = min(0.5, (1 + index) / (10 + index))
        expected = decay * expected + (1 - decay) * weights
    saved = deserialise(tmp_path / "model.pt")["networks"][0]["projector.table.weight"]
    torch.testing.assert_close(saved, expected)
    assert not torch.allclose(saved, history[-1], atol=1e-4)


def test_train_detector_sets_a_threshold_that_holds_on_new_clips(tmp_path):
    detector = train_detector(write_clips(tmp_path / "mill", 40), **CONTROL)
    assert compute_flagged_rate(detector) <= 0.15


@pytest.mark.parametrize("model", list(PRESETS)[1:])
def test_train_detector_ranks_a_fault_first_with_every_model(model, data, capsys):
    detector = train_detector(data, model=model, steps=40, batch=8, lengths=(2.0,))
    assert ("pump has one ID" in capsys.readouterr().err) == model.startswith("idc")
    normal = detector.judge(generate_hum(1500, seed=999), RATE)
    assert detector.judge(generate_hum(1500, seed=999, whine=0.1), RATE).score > normal.score
    if model != "spectrum":
        machine = detector.machines[FAN]
        assert len(detector.networks) == 2 and len(machine.network_keys) == 15
        assert len(machine.scorers[2.0].calibration_scores) == 5  # only unseen clips


def test_train_detector_runs_the_paper_preset_on_the_cpu(tmp_path):
    data = write_dataset(tmp_path / "data", {FAN: 400}, train_count=5, test_count=1)
    changes = dict(steps=2, batch=2, crop=32, lengths=(2.0,), ddim_steps=2)
    train_detector(data, tmp_path, preset="paper", **changes)
    assert len(load_weights(tmp_path)) == pytest.approx(24.4e6, rel=0.01)
    assert np.isfinite(score_test_clips(tmp_path, data)).all()


def test_main_adds_a_machine_and_keeps_the_others_scores(run, data, tmp_path):
    new_data = write_dataset(tmp_path / "new", {"mill/id_00": 1000})
    assert run_main(train, new_data, "--from", run, "--out", tmp_path, "--steps", 5) == 0
    assert score_test_clips(tmp_path, data) == score_test_clips(run, data)
    new_scores = score_test_clips(tmp_path, new_data)
    assert min(new_scores[:3]) > max(new_scores[3:])
    embeddings = deserialise(tmp_path / "model.pt")["networks"][0]["projector.table.weight"]
    assert not torch.allclose(embeddings[3], embeddings[:3].mean(0))  # its initial value


def test_main_refits_another_sampler_or_scorer_without_training(run, data, tmp_path, capsys):
    options = ("--from", run, "--out", tmp_path, "--set")
    assert_refused(capsys, run_main(train, data, *options, "bands=64"), "bands", "new training")
    assert_refused(
        capsys, run_main(train, data, "--from", run, "--out", run, "--overwrite"), "another"
    )
    assert_refused(capsys, run_main(train, data / "fan", *options, "scorer=l1"), "add pump/id_00")
    assert run_main(train, data, *options, "scorer=l1", "add_noise=true", "ddim_steps=2") == 0
    assert load_weights(tmp_path).equal(load_weights(run))
    assert max(score_test_clips(tmp_path, data)) < 1


@pytest.mark.parametrize("includes_earlier_clips", [False, True])
def test_train_detector_learns_one_false_alarm_and_keeps_the_rest(tmp_path, includes_earlier_clips):
    directory = write_clips(tmp_path / "mill", 40)
    before = train_detector(directory, tmp_path / "run", **CONTROL)
    path = write_audio(directory / "new.wav", generate_hum(seed=77, whine=0.03))
    after = train_detector(directory if includes_earlier_clips else path, base=tmp_path / "run")
    assert before.judge(path).decision and not after.judge(path).decision
    assert after.record["clips"] == {"mill": 41}
    assert compute_flagged_rate(after) <= 0.15
    assert compute_flagged_rate(after, hz=450) == 1


@pytest.mark.parametrize("scorer", ["knn", "gmm"])
def test_train_detector_adapts_to_a_moved_microphone(tmp_path, scorer):
    def move_microphone(samples):
        return 2.5 * (samples + 0.4 * np.roll(samples, 48))

    before = train_detector(write_clips(tmp_path / "mill", 40), tmp_path, scorer=scorer, **CONTROL)
    clips = [move_microphone(generate_hum(seed=seed)) for seed in range(100, 112)]
    after = train_detector({"mill": clips}, rate=RATE, base=tmp_path, adapt=True)
    assert compute_flagged_rate(before, move_microphone) == 1
    assert compute_flagged_rate(after, move_microphone) <= 0.15
    assert compute_flagged_rate(after, move_microphone, whine=0.03) == 1


def test_train_detector_learns_a_brief_recurring_state():
    clips = [generate_hum(550 if seed % 33 == 5 else 400, seed=seed) for seed in range(165)]
    detector = train_detector({"mill": np.concatenate(clips)}, rate=RATE, **CONTROL)
    assert compute_flagged_rate(detector, hz=550) < 0.1
    assert compute_flagged_rate(detector, whine=0.03) == 1


def test_main_lists_a_faulty_stretch_of_a_long_file(tmp_path, capsys):
    samples = generate_hum(seconds=61)
    samples[20 * RATE : 22 * RATE] += generate_hum(whine=0.1) - generate_hum()
    path = write_audio(tmp_path / "mill" / "all day.flac", samples)
    assert run_main(train, path, "--out", tmp_path, "--model", "spectrum", *SMALL_OPTIONS) == 0
    assert "all day.flac at 20 s (far out)" in capsys.readouterr().err
    assert Detector.load(tmp_path).judge(generate_hum(seed=5, whine=0.1), RATE).decision


def test_train_detector_leaves_out_isolated_faults(tmp_path, capsys):
    directory = write_clips(tmp_path / "mill", 40)
    for index in (3, 17, 31):
        write_audio(directory / f"{index:02}.wav", generate_hum(seed=index, whine=0.03))
    assert compute_flagged_rate(train_detector(directory, tmp_path, **CONTROL), whine=0.03) == 1
    report = capsys.readouterr().err.split("taken for faulty")[1].splitlines()[0]
    assert re.findall(r"(\d+)\.wav", report) == ["03", "17", "31"]
    assert train_detector(directory, base=tmp_path).record["clips"] == {"mill": 37}
    assert train_detector(directory, base=tmp_path, suspects=0).record["clips"] == {"mill": 40}


@pytest.mark.parametrize(("domain", "expected_count"), [("source", 28), ("target", 30)])
def test_train_detector_keeps_a_target_domains_clips(tmp_path, domain, expected_count):
    write_clips(tmp_path / "fan/train", 28, "section_00_source_train_normal_00")
    write_clips(tmp_path / "fan/train", 2, f"section_00_{domain}_train_normal_01", hz=900)
    assert train_detector(tmp_path, **CONTROL).record["clips"] == {"fan/section_00": expected_count}


def test_main_trains_on_short_clips_and_reports_a_bad_file(tmp_path, capsys):
    directory = write_clips(tmp_path / "mill", 6, seconds=1.3)
    shutil.copy(directory / "00.wav", directory / "00 copy.wav")
    (directory / "junk.wav").write_text("no sound")
    assert run_main(train, directory, "--out", tmp_path, "--steps", 2) == 2
    errors = capsys.readouterr().err
    assert "found mill: 6 clips" in errors and "junk.wav: unreadable" in errors
    assert "1 copies" in errors
    assert list(Detector.load(tmp_path).machines["mill"].scorers) == [1.0, 1.3]


@pytest.mark.parametrize("rate", [8000, RATE])
def test_train_detector_uses_the_bandwidth_of_its_recordings(rate):
    def record(**hum_options):
        return resample_poly(resample_poly(generate_hum(**hum_options), 1, 2), rate, 8000)

    detector = train_detector(
        {"mill": [record(seed=seed) for seed in range(20)]}, rate=rate, **CONTROL
    )
    assert 3200 <= detector.settings.features.top_hz <= 4000
    assert detector.judge(record(seed=99, whine=0.03), rate).decision


@pytest.mark.parametrize(("gain", "is_lowered"), [(1, False), (0.005, True)])
def test_train_detector_keeps_quiet_bands_that_hold_sound(gain, is_lowered):
    def record(**hum_options):
        samples = generate_hum(**hum_options)
        low_part = resample_poly(resample_poly(samples, 1, 2), 2, 1)
        return np.round(gain * 2**15 * (low_part + 0.04 * samples)).astype(np.int16)

    recordings = {"mill": [record(seed=seed) for seed in range(20)]}
    detector = train_detector(recordings, rate=RATE, **CONTROL)
    assert (detector.settings.features.top_hz < 7200) == is_lowered


def test_train_detector_judges_silence_by_the_sample_format(tmp_path):
    for subtype in ("FLOAT", "PCM_16"):
        for seed in range(5):
            path = tmp_path / subtype / f"{seed}.wav"
            write_audio(path, generate_hum(seed=seed) / 3000, subtype=subtype)
    assert train_detector(tmp_path / "FLOAT", **CONTROL).record["clips"] == {"FLOAT": 5}
    with pytest.raises(InputError, match="silent"):
        train_detector(tmp_path / "PCM_16", **CONTROL)


@pytest.mark.parametrize("noise_level", [0, 3e-4])
def test_train_detector_refuses_a_dead_channel(noise_level):
    noise = np.random.default_rng(0).normal(0, noise_level, 2 * RATE)
    clips = [np.stack([noise, generate_hum(seed=seed)], 1) for seed in range(5)]
    with pytest.raises(InputError, match="--channel 1"):
        train_detector({"mill": clips}, rate=RATE, **CONTROL)
    assert train_detector({"mill": clips}, rate=RATE, channel=1, **CONTROL).machines


def test_main_refuses_invalid_input_before_any_work(run, data, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    write_clips(tmp_path / "few", 1)
    bad_path = tmp_path / "junk.wav"
    bad_path.write_text("no sound")
    out = ("--out", tmp_path / "run")
    for arguments, phrase in [
        ((tmp_path / "absent", *out), "no such file"),
        ((tmp_path / "empty", *out), "no recordings"),
        ((tmp_path / "few", *out), "too few clips"),
        ((bad_path, *out), "junk.wav: unreadable"),
        ((data / "fan/test", *out), "no normal training clips"),
        ((data, "--out", run), "finished run"),
        ((data, "--out", bad_path / "run"), "cannot write"),
        ((data, *out, "--false-alarm-rate", 5), "below 1"),
        ((data, *out, "--steps", -1), "out of range"),
        ((data, *out, "--set", "colour=red"), "the settings are"),
        ((data, *out, "--set", "level=high"), "expected a value"),
        ((data, *out, "--set", "widths=65536"), "limit of 1024"),
        ((data, *out, "--set", "batch=1000000"), "limit of 4096"),
        ((data, *out, "--set", "fft=1048576"), "limit of 16384"),
        ((data, *out, "--set", "lengths=100000"), "limit of 120"),
        ((data, *out, "--set", "components=100000"), "limit of 64"),
        ((data, *out, "--preset", "paper", "--set", "batch=4000"), "the limit is"),
        ((data, *out, "--adapt"), "needs --from"),
        ((tmp_path / "few", *out, "--adapt", "--from", run), "no machine few"),
        ((data, *out, "--device", "abacus"), "no such device"),
        ((data,), "--out"),
    ]:
        assert_refused(capsys, run_main(train, *arguments), phrase)
    assert not (tmp_path / "run").exists()


def test_presets_use_only_existing_settings():
    names = {name for model in PRESETS.values() for changes in model.values() for name in changes}
    assert names <= flatten_settings(Settings()).keys()


def test_main_trains_one_model_in_two_processes(data, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    process = run_python(
        *launcher, "train.py", data, "--out", tmp_path, *SMALL_OPTIONS, "--steps", 60
    )
    assert process.returncode == 0 and process.stderr.count(b"wrote") == 1, process.stderr
    losses = Detector.load(tmp_path).record["losses"]["all machines"]
    assert losses[-1] < 0.95 * losses[0]


def test_train_detector_beats_the_control_under_tonal_background_noise():
    """Background tones dominate a distance between spectra. The network discounts them."""
    rng = np.random.default_rng(0)
    hz = np.fft.rfftfreq(2 * RATE, 1 / RATE)

    def generate_clip(ripple):
        magnitudes = 1 + ripple * np.sign(np.sin(hz / 60))
        for centre in rng.uniform(100, 7000, rng.integers(0, 8)):
            magnitudes += rng.uniform(2, 6) * (abs(hz - centre) < 30)
        return 0.02 * np.fft.irfft(magnitudes * np.fft.rfft(rng.standard_normal(2 * RATE)))

    training_clips = [generate_clip(0) for _ in range(100)]
    labels = [0, 1] * 40
    test_clips = [generate_clip(0.12 * label) for label in labels]
    aucs = {}
    for model in ("udasd", "spectrum"):
        changes = dict(model=model, steps=200, batch=8, lengths=(2.0,), pooling=("mean",))
        detector = train_detector({"mill": training_clips}, rate=RATE, **changes)
        aucs[model] = compute_auc(labels, [detector.judge(x, RATE).score for x in test_clips])
    assert aucs["udasd"] > aucs["spectrum"] + 0.05, aucs


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
def test_train_detector_finds_the_real_valves_faults():
    detector = train_detector(REAL_DATA / "dcase2023", model="spectrum", lengths=(10.0,))
    results = list(judge_clips(detector, find_clips([REAL_DATA / "dcase2023"], True)[0]))
    assert np.mean([verdict.decision for clip, verdict in results if clip.label == 0]) < 0.15
    assert compute_auc([clip.label for clip, _ in results], [v.score for _, v in results]) > 0.85
