import io
import json
import signal
import subprocess
import sys
import time
from datetime import datetime

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly
from support import FAN, RATE, ROOT, assert_refused, generate_hum, run_main, run_python, write_audio

import monitor
from monitor import Monitor, score_stream
from pipeline.decoding import open_array
from pipeline.pipes import iterate_with_timeout, open_pipe
from pipeline.windows import slide_windows


def monitor_samples(detector, *parts):
    windows = slide_windows(open_array(np.concatenate(parts), RATE), 0, 2, 1)
    return list(score_stream(Monitor(detector, [FAN], 1), windows))


def monitor_bytes(detector, data):
    stream, is_raw = open_pipe(io.BytesIO(data), RATE)
    return list(score_stream(Monitor(detector, [FAN], 1, is_raw), slide_windows(stream, 0, 2, 1)))


def encode_samples(samples, rate, subtype, container):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=container)
    return buffer.getvalue()


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_main_gives_the_scores_of_judge(run, detector, rate):
    pcm = (resample_poly(generate_hum(seconds=4, seed=400), rate, RATE) * 2**15).astype("<i2")
    process = run_python("monitor.py", run, "-", "--rate", rate, input=pcm.tobytes() + b"\0")
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert process.returncode == 0 and [report["time"] for report in reports] == [2, 3, 4]
    for index, report in enumerate(reports):
        verdict = detector.judge(pcm[index * rate : (index + 2) * rate], rate, FAN)
        assert report["score"] == pytest.approx(verdict.score, abs=1e-4)
        assert (report["threshold"], report["machine"]) == (verdict.threshold, FAN)
        assert report["decision"] == verdict.decision
        assert abs(datetime.fromisoformat(report["timestamp"]).timestamp() - time.time()) < 300


def test_main_reports_and_saves_an_alarm(run, tmp_path, capsys):
    parts = [
        generate_hum(seconds=20),
        generate_hum(seconds=15, whine=0.03),
        generate_hum(seconds=30),
    ]
    path = write_audio(tmp_path / "a.wav", np.concatenate(parts))
    assert run_main(monitor, run, path, "--save-audio", tmp_path / "alarms") == 0
    reports = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    alarms = [report for report in reports if report["alarm"]]
    assert 28 <= alarms[0]["time"] <= 31 and 35 <= alarms[-1]["time"] <= 50
    assert "louder than usual near" in alarms[0]["reason"] and "reason" not in reports[0]
    (saved_path,) = (tmp_path / "alarms").iterdir()
    expected = soundfile.read(path)[0][: round(alarms[0]["time"] + 10) * RATE]
    assert np.array_equal(soundfile.read(saved_path)[0], expected)


def test_score_stream_raises_no_alarm_on_a_bang(detector):
    samples = generate_hum(seconds=30, seed=2)
    samples[15 * RATE : 15 * RATE + 800] = np.random.default_rng(0).normal(0, 0.5, 800)
    reports = monitor_samples(detector, samples)
    assert any(report["score"] > 3 * report["threshold"] for report in reports)
    assert not any(report["alarm"] for report in reports)


@pytest.mark.parametrize(("noise_level", "status"), [(0, "silent"), (0.004, "stopped")])
def test_score_stream_names_a_dead_microphone_or_a_stopped_machine(detector, noise_level, status):
    noise = np.random.default_rng(0).normal(0, noise_level, 15 * RATE)
    last = monitor_samples(detector, generate_hum(seconds=3), noise)[-1]
    assert last["status"].startswith(status) and last["score"] is None and not last["alarm"]


def test_score_stream_reports_a_stalled_input(detector):
    def generate_nothing():
        time.sleep(0.3)
        yield from ()

    windows = iterate_with_timeout(generate_nothing(), 0.05)
    reports = list(score_stream(Monitor(detector, [FAN], 1), windows))
    assert reports and all("stalled" in report["status"] for report in reports)


@pytest.mark.parametrize(
    ("rate", "subtype", "channel_count"), [(48000, "PCM_24", 1), (RATE, "FLOAT", 2)]
)
def test_open_pipe_honours_a_wav_header(detector, rate, subtype, channel_count):
    samples = generate_hum(seconds=3, seed=401)
    channels = np.tile(resample_poly(samples, rate, RATE)[:, None], channel_count)
    reports = monitor_bytes(detector, encode_samples(channels, rate, subtype, "WAV"))
    expected = [report["score"] for report in monitor_samples(detector, samples)]
    assert [report["score"] for report in reports] == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("rate", "subtype", "channel_count", "cause"),
    [
        (RATE, "PCM_16", 2, "stereo s16le at 16000"),
        (RATE, "PCM_32", 1, "mono s32le at 16000"),
        (RATE, "FLOAT", 1, "mono f32le at 16000"),
        (44100, "PCM_16", 1, "mono s16le at 44100"),
    ],
)
def test_score_stream_names_a_wrong_raw_format(detector, rate, subtype, channel_count, cause):
    samples = resample_poly(generate_hum(seconds=8), rate, RATE)
    data = encode_samples(np.tile(samples[:, None], channel_count), rate, subtype, "RAW")
    reports = monitor_bytes(detector, data)
    assert reports and all(cause in report["status"] and not report["alarm"] for report in reports)


def test_score_stream_does_not_blame_the_format_for_a_fault(detector):
    data = encode_samples(generate_hum(800, seconds=12, whine=0.1), RATE, "PCM_16", "RAW")
    assert monitor_bytes(detector, data)[-1]["alarm"]


@pytest.mark.skipif(sys.platform == "win32", reason="signals differ")
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_main_ends_cleanly(run, ending):
    def restore_interrupt():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    pcm = encode_samples(generate_hum(), RATE, "PCM_16", "RAW")
    command = [sys.executable, ROOT / "monitor.py", run, "-"]
    with subprocess.Popen(command, bufsize=0, preexec_fn=restore_interrupt, **pipes) as process:
        process.stdin.write(pcm)
        assert json.loads(process.stdout.readline())["status"] == "ok"  # so each line is flushed
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(pcm)
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_main_refuses_bad_input_in_one_line(run, tmp_path, capsys):
    short_path = write_audio(tmp_path / "short.wav", generate_hum(seconds=1.5))
    assert_refused(capsys, run_main(monitor, run, short_path), "short.wav", "before one window")
    assert_refused(capsys, run_main(monitor, run, short_path, "--window", 9), "thresholds for")
    assert_refused(capsys, run_main(monitor, run, "-", "--rate", 8000), "too low")
    assert_refused(capsys, run_main(monitor, run, tmp_path / "absent.wav"), "absent.wav")
