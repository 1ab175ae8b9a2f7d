"""The project's structure: imports, stand-alone files, packaging, and the docs' commands."""

import ast
import graphlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run_python

from detector import Detector
from pipeline import VERSION

LAYERS = [
    {"features", "udasd", "gmm", "autoencoders"},
    {"scoring"},
    {"presets"},
    {"pipeline"},
    {"detector"},
    {"train", "evaluate", "monitor"},
]
LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "soundfile"}


def list_imports(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_each_file_imports_only_lower_layers_and_the_four_libraries():
    assert {path.stem for path in ROOT.glob("*.py")} == set.union(*LAYERS) - {"pipeline"}
    allowed = set(LIBRARIES)
    for layer in LAYERS:
        paths = [ROOT / f"{name}.py" for name in layer]
        if layer == {"pipeline"}:
            paths = ROOT.glob("pipeline/*.py")
            allowed |= layer
        for path in paths:
            extras = {name.partition(".")[0] for name in list_imports(path)} - allowed
            assert extras == ({"matplotlib"} if path.stem == "plots" else set()), path
        allowed |= layer


def test_pipeline_has_no_import_cycle():
    graph = {f"pipeline.{path.stem}": list_imports(path) for path in ROOT.glob("pipeline/*.py")}
    assert "pipeline.errors" in list(graphlib.TopologicalSorter(graph).static_order())


@pytest.mark.parametrize(
    ("name", "expected"), [("features", b"444 Hz"), ("udasd", b"24,404,865"), ("gmm", b"0.75")]
)
def test_teaching_files_run_alone(tmp_path, name, expected):
    assert expected in run_python(shutil.copy(ROOT / f"{name}.py", tmp_path), cwd=tmp_path).stdout


def test_wheel_installs_and_runs_elsewhere(data, tmp_path):
    assert run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path).returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--target", site]
    assert run_python("-m", "pip", "install", *options, wheel).returncode == 0
    assert {path.name for path in site.iterdir()} == {"bin", "udasd", f"udasd-{VERSION}.dist-info"}
    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    def run_script(name, *arguments):
        command = [shutil.which(name, path=site / "bin"), *arguments]
        return subprocess.run(command, check=True, capture_output=True, **process_options).stdout

    clip = min(data.glob("pump/test/*"))
    assert VERSION.encode() in run_script("udasd-train", "--version")
    run_script("udasd-train", data / "pump", "--out", "run", "--steps", "2")
    assert b"pump/id_00" in run_script("udasd-evaluate", "run", data / "pump")
    assert b'"status": "ok"' in run_script("udasd-monitor", "run", clip)
    code = f"from udasd.detector import Detector; print(Detector.load('run').judge({str(clip)!r}))"
    assert b"pump/id_00" in run_python("-c", code, **process_options).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A copy of the project with a shortened training, a demo run, and the README's directories."""
    directory = tmp_path_factory.mktemp("clone")
    for pattern in ("*.py", "pipeline/*.py", "experiments/*.py", "porting/*.py", "docs/*.md"):
        for path in ROOT.glob(pattern):
            (directory / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
            shutil.copy(path, directory / path.relative_to(ROOT))
    with (directory / "presets.py").open("a") as file:
        file.write("UDASD_FAST.update(step_range=(10, 10), batch=2, lengths=(3.0, 10.0))\n")
    process = run_python("-m", "experiments.demo", "--clips", 5, cwd=directory)
    assert process.returncode == 0 and b"synthetic" in process.stdout, process.stderr
    for target, pattern in (("recordings/pump", "train/*id_00*"), ("today/pump", "test/*id_00*")):
        (directory / target).mkdir(parents=True)
        for index, path in enumerate(sorted(directory.glob(f"data/demo/fan/{pattern}"))):
            shutil.copy(path, directory / target / f"{index}.wav")
    return directory


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/porting.md"])
def test_documented_commands_and_snippets_run(clone, page):
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    assert lines
    for line in lines:
        arguments = shlex.split(line, comments=True)[1:]
        if "experiments.demo" in arguments:
            arguments += ["--clips", 5]
        process = run_python(*arguments, cwd=clone)
        assert process.returncode == 0, (line, process.stderr)
    process = run_python("-c", "\n".join(read_code_blocks(page, "python")), cwd=clone)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("edit", read_code_blocks("docs/tutorial.md", "diff"))
def test_each_exercise_runs_and_changes_the_scores(clone, tmp_path, edit):
    heading, removed, added = edit.splitlines()
    shutil.copytree(
        clone, tmp_path, ignore=shutil.ignore_patterns("data", "runs"), dirs_exist_ok=True
    )
    path = tmp_path / heading.removeprefix("# ")
    source = path.read_text("utf-8")
    assert removed[1:].strip() in source
    path.write_text(source.replace(removed[1:].strip(), added[1:].strip()), "utf-8")
    clip = min(clone.glob("data/demo/valve/test/*id_02*"))
    code = f"""from train import train_detector
print(train_detector({str(clone / "data/demo")!r}).judge({str(clip)!r}).score)"""
    process = run_python("-c", code, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    original_score = Detector.load(clone / "runs/demo").judge(clip).score
    assert float(process.stdout) != pytest.approx(original_score, abs=1e-5)


def test_one_page_script_prints_each_machines_auc(clone):
    script_path = clone / "experiments/one_page.py"
    script_path.write_text(script_path.read_text("utf-8").replace("steps=300", "steps=20"), "utf-8")
    output = run_python("-m", "experiments.one_page", cwd=clone).stdout.decode()
    aucs = [float(value) for value in re.findall(r" AUC +([\d.]+)", output)]
    assert len(aucs) == 3 and min(aucs) > 60


def test_lecture_writes_its_figures_and_clips(clone):
    process = run_python("-m", "experiments.lecture", "runs/demo", "data/demo", cwd=clone)
    assert process.returncode == 0, process.stderr
    assert len(list(clone.glob("runs/lecture/*.png"))) == 8
    assert len(list(clone.glob("runs/lecture/*.wav"))) == 2


def test_notebook_runs_and_draws_every_picture(clone):
    process = run_python("-m", "experiments.notebook", cwd=clone)
    assert process.returncode == 0, process.stderr
    cells = json.loads((clone / "tutorial.ipynb").read_text("utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    picture_count = (ROOT / "docs/tutorial.md").read_text("utf-8").count("](pictures/")
    assert sum("image/png" in output.get("data", {}) for output in outputs) == picture_count


@pytest.mark.parametrize("page", ["docs/papers.md", "docs/tutorial.md"])
def test_documented_tests_exist(page):
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/test_*.py"))
    names = re.findall(r"`(test_\w+)`", (ROOT / page).read_text("utf-8"))
    assert names and [name for name in names if f"def {name}(" not in sources] == []
