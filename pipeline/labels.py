"""Read labels from names and from CSV files. 0 is normal, and 1 is anomalous."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import InputError

NORMAL_WORDS = "normal normals healthy ok okay good nominal 正常 良品 정상"
ANOMALOUS_WORDS = """anomaly anomalies anomalous abnormal abnormals abnormality anormal unhealthy
    faulty fault faults ng nok bad defect defects defective broken damage damaged fail failed
    failing failure failures malfunction notok 異常 异常 故障 不良 不良品 비정상"""
LABEL_WORDS = dict.fromkeys(NORMAL_WORDS.split(), 0) | dict.fromkeys(ANOMALOUS_WORDS.split(), 1)
NEGATIONS = {"not", "non", "no", "without"}
# Words that accompany a label in a directory's name, and do not name a machine.
GENERIC_WORDS = """data dataset sound sounds audio wav wavs clip clips sample samples recording
    recordings file files set class condition state operation train training test testing ind cnt"""

FILE_COLUMNS = {"file", "filename", "filepath", "path", "name", "fname", "clip", "recording", "wav"}
LABEL_COLUMNS = {"label", "labels", "class", "condition", "status", "anomaly", "isanomaly"}
LABEL_VALUES = dict.fromkeys(("0", "0.0", "false", "no"), 0)
LABEL_VALUES |= dict.fromkeys(("1", "1.0", "true", "yes"), 1)


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name, split at digits, punctuation and camelCase."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def parse_label(name: str) -> int | None:
    """Return the label that a name states. If it states both, it is anomalous."""
    words = split_words(name)
    labels = []
    for index, word in enumerate(words):
        if word in LABEL_WORDS and words[index + 1 : index + 2] != ["detection"]:
            # "no" also abbreviates "number", as in pump_no_3_normal, so it must be adjacent.
            is_adjacent = re.search(rf"(no|not|non|without)[\W_]*{word}", name.casefold())
            follows_negation = index > 0 and words[index - 1] in NEGATIONS and is_adjacent
            is_negated = follows_negation or words[index + 1 : index + 2] == ["free"]
            labels.append(1 - LABEL_WORDS[word] if is_negated else LABEL_WORDS[word])
    return max(labels, default=None)


def strip_label(name: str) -> str:
    """Return what a labelled directory's name says of its machine: "pump_ok" gives "pump"."""
    ignored_words = {*LABEL_WORDS, *NEGATIONS, *GENERIC_WORDS.split(), "free"}
    parts = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)
    kept_parts = [
        part for part in parts if part.isdigit() or set(split_words(part)) - ignored_words
    ]
    return "_".join(kept_parts) if split_words(" ".join(kept_parts)) else ""


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts "clip 9" before "clip 10", and equates "7" with "007"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def normalise_name(name: str) -> str:
    """Return a form of a file name that survives a spreadsheet."""
    return get_natural_sort_key(unicodedata.normalize("NFC", name).strip().casefold())


def get_ancestor_name(path: Path, depth: int) -> str:
    """Return the normalised name of the directory that is depth levels above path's own."""
    names = Path(os.path.abspath(path)).parent.parts[::-1]
    return normalise_name(names[depth]) if depth < len(names) else ""


def parse_label_cell(cell: str) -> int | None:
    """Return the label in a CSV cell, if it holds one."""
    return LABEL_VALUES.get(cell.strip().casefold(), parse_label(cell))


def read_label_rows(path: Path) -> list[tuple[str, str]]:
    """Return the file name and label cell of each row, or nothing if path is not a label file."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        first_line = file.readline(10_000)
        delimiter = max(",;\t", key=first_line.count)
        header = next(csv.reader([first_line], delimiter=delimiter), [])
        names = ["".join(split_words(cell)) for cell in header]
        file_columns = [index for index, name in enumerate(names) if name in FILE_COLUMNS]
        label_columns = [index for index, name in enumerate(names) if name in LABEL_COLUMNS]
        if "threshold" in names:  # evaluate.py's own scores.csv
            return []
        if "label" in path.stem.casefold() and len(header) == 2:
            file_columns = file_columns or [0]
            if not label_columns and parse_label_cell(header[1]) is not None:  # no header row
                label_columns = [1]
                file.seek(0)
        if not (file_columns and label_columns):
            return []
        # A column that is called "label" wins over one that is called "status".
        label_column = min(label_columns, key=lambda index: not names[index].startswith("label"))
        rows = [row + [""] * len(header) for row in csv.reader(file, delimiter=delimiter)]
    return [(row[file_columns[0]], row[label_column]) for row in rows if row[label_column].strip()]


def load_labels(table_path: Path, audio_paths: Sequence[Path]) -> dict[Path, int]:
    """Return the labels that a table gives to any of audio_paths. Other tables give none."""
    try:
        rows = read_label_rows(table_path) if table_path.suffix.lower() in (".csv", ".tsv") else []
    except csv.Error as error:
        raise InputError(f"{table_path}: {error}") from None
    paths_by_name = defaultdict(list)
    for path in audio_paths if rows else ():
        for name in {path.name, path.stem}:
            paths_by_name[normalise_name(name)].append(path)

    labels: dict[Path, int] = {}
    for name, cell in rows:
        *directories, file_name = map(normalise_name, re.split(r"[/\\]", name))
        matches = paths_by_name[file_name]
        # Among files of one name, prefer those below the table, then those in the named directory.
        below = [path for path in matches if path.is_relative_to(table_path.parent)]
        matches = below or matches
        for depth, directory in enumerate(reversed(directories)):
            narrowed = [path for path in matches if get_ancestor_name(path, depth) == directory]
            matches = narrowed or matches
        label = parse_label_cell(cell)
        if "\ufffd" in name or (matches and label is None):
            raise InputError(
                f"{table_path}: cannot read the row {name},{cell}; save it as CSV UTF-8, with the"
                " labels 0 or normal, and 1 or anomaly"
            )
        for path in matches:
            labels[path] = max(labels.get(path, 0), label or 0)
    if not labels and "label" in table_path.stem.casefold():
        raise InputError(
            f"{table_path}: it labels none of the recordings; save it as CSV UTF-8 with the"
            " columns file and label, or move it"
        )
    return labels
