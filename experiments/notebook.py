"""Convert docs/tutorial.md to a Jupyter notebook, and run it. It needs `make demo` first."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from experiments.tutorial import TUTORIAL_PATH
from pipeline.console import ArgumentParser, log_message, run_command
from pipeline.errors import InputError
from pipeline.files import write_new_file

SETUP_CODE = """from IPython.display import Audio, Image

from experiments.tutorial import draw_picture"""
CELL_PATTERN = re.compile(r"```python\n(.*?)\n```|!\[[^]]*\]\(pictures/(\w+)\.png\)", re.DOTALL)


def convert_tutorial(page: str) -> Any:
    """Return a notebook in which each code block is a cell, and each picture is drawn afresh."""
    cells = [new_code_cell(SETUP_CODE)]
    parts = CELL_PATTERN.split(page) + [""] * 2
    for text, code, picture in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if text.strip():
            cells.append(new_markdown_cell(text.strip()))
        if code:
            cells.append(new_code_cell(code))
        if picture:
            cells.append(new_code_cell(f'Image(draw_picture("{picture}", globals()))'))
        if picture == "samples":
            cells.append(new_code_cell("Audio(samples.numpy(), rate=16_000)"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


def main(argv: Sequence[str] | None = None) -> int:
    """Write the executed notebook in the current directory, and return the exit status."""
    ArgumentParser(__doc__).parse_args(argv)
    if not Path("runs/demo/model.pt").exists():
        raise InputError("runs/demo/model.pt: no such file; run `make demo` first")
    notebook = convert_tutorial(TUTORIAL_PATH.read_text("utf-8"))
    NotebookClient(notebook, timeout=600).execute()
    path = write_new_file(Path("tutorial.ipynb"), nbformat.writes(notebook).encode())
    log_message(f"wrote {path}: open it with Jupyter, in this environment")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
