import io
import shutil
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
import soundfile
from support import RATE, ROOT, generate_hum, run_main, write_audio

from experiments import download, reproduce, runs, studies
from pipeline.errors import InputError
from pipeline.settings import apply_changes, get_preset, parse_setting

QUICK_OPTIONS = ["--preset", "fast", "--set", "steps=3", "lengths=1", "batch=4"]


def build_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("../escaped.txt", "outside")
        for index in range(15):
            split = "train" if index < 7 else "test"
            domain = ("source", "target")[index % 2]
            label = "anomaly" if index > 10 else "normal"
            wav = io.BytesIO()
            samples = generate_hum(seconds=1, seed=index, whine=0.03 if index > 10 else 0)
            soundfile.write(wav, samples, RATE, format="WAV")
            name = f"bearing/{split}/section_00_{domain}_{split}_{label}_{index:04}.wav"
            archive.writestr(name, wav.getvalue())
    return buffer.getvalue()


@pytest.fixture
def server(monkeypatch):
    """A loopback server that fails as its list `failures` says, and then succeeds."""
    state = SimpleNamespace(failures=[], requests=[], waits=[], archive=build_archive())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.headers)
            failure = state.failures.pop(0) if state.failures else None
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
            body = b"" if isinstance(failure, int) else state.archive[offset:]
            self.send_response(failure if isinstance(failure, int) else 206 if offset else 200)
            self.send_header("Content-Length", str(len(body)))
            if failure == 429:
                self.send_header("Retry-After", "17")
            self.end_headers()
            if failure == "drop":
                body = body[: len(body) // 2]
            if failure == "corrupt":
                body = body[:9000] + b"x" * 9 + body[9009:]
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        Thread(target=http.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}/dev_{{}}.zip"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=state.waits.append))
        for year in download.DATASETS:
            monkeypatch.setitem(download.DATASETS, year, download.Dataset(url, ("bearing", "fan")))
        yield state
        http.shutdown()


def test_download_types_survives_each_kind_of_failure(server, tmp_path):
    server.failures = ["corrupt", "drop", 429, 403, "drop"]
    download.download_types(download.DATASETS[2022], ["bearing"], tmp_path / "data")
    assert len(list(tmp_path.glob("data/bearing/*/*.wav"))) == 15
    assert not list(tmp_path.rglob("escaped.txt"))
    assert ["Range" in headers for headers in server.requests] == [0, 0, 1, 1, 0, 1]
    assert all(headers["User-Agent"].startswith("udasd/") for headers in server.requests)
    assert 17 in server.waits
    assert (tmp_path / "data/dev_bearing.zip").read_bytes() == server.archive


def test_download_types_says_where_to_put_an_archive_that_it_cannot_fetch(server, tmp_path):
    server.failures = [503] * 10
    with pytest.raises(InputError, match=r"http://127.*save it as .*dev_bearing\.zip"):
        download.download_types(download.DATASETS[2022], ["bearing"], tmp_path)
    (tmp_path / "dev_bearing.zip").write_bytes(server.archive)
    download.download_types(download.DATASETS[2022], ["bearing"], tmp_path)
    assert (tmp_path / "bearing/train").is_dir() and len(server.requests) == 6


def test_main_runs_from_download_to_tables_and_then_reuses_them(
    server, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    arguments = ["--types", "bearing", "--rows", "l1", *QUICK_OPTIONS]
    assert run_main(reproduce, *arguments) == 0
    errors = capsys.readouterr().err
    assert "GB of disk" in errors and "on this hardware" in errors
    out = tmp_path / "runs/reproduce"
    report = (out / "udasd_fast.md").read_text("utf-8")
    for phrase in ("L1 score", "Hmean pAUC", "published 68.37", "7 training and 8 test clips"):
        assert phrase in report
    assert "77.16" not in report  # that figure is of all seven types
    assert len(list(out.glob("*.png"))) == 6
    modification_times = {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert run_main(reproduce, *arguments) == 0
    assert modification_times == {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    assert len(server.requests) == 1


def test_main_reports_the_autoencoders_costs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["--study", "autoencoders", "--types", "bearing", "--rows", "idccae"]
    assert run_main(reproduce, *arguments, *QUICK_OPTIONS) == 0
    assert "8 MiB" in (tmp_path / "runs/reproduce/autoencoders_fast.md").read_text("utf-8")


def test_get_run_directory_depends_on_code_options_and_data(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "ROOT", tmp_path)
    shutil.copy(ROOT / "udasd.py", tmp_path)
    write_audio(tmp_path / "mill/a.wav", generate_hum())

    def get_directory(*options):
        return runs.get_run_directory(
            tmp_path, "udasd", runs.compute_data_digest([tmp_path]), options
        )

    directories = [get_directory(), get_directory(), get_directory("--seed=1")]
    write_audio(tmp_path / "mill/a.wav", generate_hum(seed=1))
    directories.append(get_directory())
    with (tmp_path / "udasd.py").open("a") as file:
        file.write("NUM_TIMESTEPS = 500\n")
    directories.append(get_directory())
    assert directories[0] == directories[1] and len(set(directories)) == 4


@pytest.mark.parametrize(
    ("preset", "variants"),
    [
        ("paper", studies.list_udasd_variants("paper")),
        ("fast", studies.list_udasd_variants("fast")),
        ("fast", studies.list_autoencoder_variants(include_grid=False)),
        ("fast", studies.list_ladder_variants()),
    ],
)
def test_every_variant_has_valid_and_distinct_settings(preset, variants):
    settings = {}
    for variant in variants:
        base = settings[variant.base] if variant.base else get_preset(variant.model, preset)
        changes = dict(map(parse_setting, variant.settings.split()))
        settings[variant.name] = apply_changes(base, changes)
    assert len(set(settings.values())) == len(variants)
    assert settings.get("default", get_preset("udasd", "fast")) == get_preset("udasd", "fast")
