"""Derive machines, splits and labels from directory and file names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from pipeline.decoding import DECODERS
from pipeline.errors import InputError
from pipeline.labels import get_natural_sort_key, load_labels, parse_label, split_words, strip_label

# Files with these extensions normally accompany recordings. Any other file is reported.
TABLE_EXTENSIONS = {".csv", ".tsv", ".xlsx", ".xls", ".ods"}
DOCUMENT_EXTENSIONS = {".txt", ".md", ".json", ".pdf", ".docx", ".png", ".jpg", ".ini", ".db"}
SPLITS = {"train": "train", "training": "train", "supplemental": "supplemental"}
SPLITS |= dict.fromkeys(("test", "testing", "source_test", "target_test", "test_rename"), "test")

# DCASE names. Attributes follow the number and may hold any word, so the patterns stop there.
SECTION_PATTERN = re.compile(
    r"(?P<unit>section_\d\d)(?:_(?P<domain>source|target))?(?:_(?P<split>train|test))?"
    r"(?:_(?P<label>normal|anomaly))?_\d{4}"
)
ID_PATTERN = re.compile(r"(?:(?P<label>normal|anomaly)_)?(?P<unit>id_\d\d)_\d{8}")
UNIT_PATTERN = re.compile(r"(id|section)_\d\d")

YEAR = r"(?:19|20)\d\d"
MONTH = r"(?:0?[1-9]|1[0-2])"
DAY = r"(?:0?[1-9]|[12]\d|3[01])"
MONTH_NAME = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]*(?:ry|ber)|ch|il|[ey]|ust|t)?"
)
TIME = r"(?:[01]?\d|2[0-3])[-_:.h][0-5]\d(?:[-_:.m][0-5]\ds?)?"
DATE_FORMS = [
    rf"{YEAR}[-_. ]{MONTH}(?:[-_. ]{DAY})?",
    rf"{YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])?",
    rf"{DAY}[-_. ]{DAY}[-_. ](?:{YEAR}|\d\d)",
    rf"\d\d[-_.]{MONTH}[-_.]{DAY}",
    rf"(?:\d+[-_. ]?)?{MONTH_NAME}(?:[-_., ]*\d+){{0,2}}",
    rf"(?:{YEAR}[-_ ]?)?(?:day|week|w(?=\d\d$))[-_ ]?\d+",
    r"(?:mon|tues|wednes|thurs|fri|satur|sun)day",
]
DATE_PATTERN = re.compile(
    rf"(?:{'|'.join(DATE_FORMS)})(?:[t_ -]\d[\d_:.hms-]*z?|\d{{4}}|\d{{6}})?|{TIME}|\d\d?h"
)


@dataclass(frozen=True)
class Clip:
    """A recording's path, and what the path says about it."""

    path: Path
    machine_directory: tuple[str, ...]  # its components, without splits, labels and dates
    unit: str = ""  # "section_00" or "id_02"; empty for a plain directory
    split: str = ""
    label: int | None = None
    domain: str = ""
    year: int = 2020  # of the challenge whose metrics and submission files apply

    def get_machine_name(self, depth: int = 1) -> str:
        """Return the machine's name, made of depth directories and the unit."""
        return "/".join(filter(None, (*self.machine_directory[-depth:], self.unit))) or "machine"


def split_directories(path: Path) -> list[str]:
    """Return the names in path's absolute form, without the drive or root."""
    return [unicodedata.normalize("NFC", part) for part in Path(os.path.abspath(path)).parts[1:]]


def find_dates(directories: Sequence[str]) -> list[bool]:
    """Return whether each of a path's directories names a date or a time, as in 2026/03/11."""
    is_date: list[bool] = []
    for index, name in enumerate(directories):
        child = "".join(directories[index + 1 : index + 2]).casefold()
        has_month = re.fullmatch(f"{MONTH}|{MONTH_NAME}", child) or DATE_PATTERN.fullmatch(child)
        is_year = re.fullmatch(YEAR, name) and has_month
        continues_date = is_date[-1:] == [True] and re.fullmatch(r"\d\d", name)
        is_date.append(bool(is_year or continues_date or DATE_PATTERN.fullmatch(name.casefold())))
    return is_date


def is_unit_directory(name: str, unit: str) -> bool:
    """Return whether a directory is named like id_02, and agrees with a file's unit, if any."""
    return bool(UNIT_PATTERN.fullmatch(name.casefold())) and unit in ("", name.casefold())


def parse_path(path: Path, root: Path | None = None) -> Clip:
    """Return what a file's name and directories say about it.

    Labels and splits count in every directory below root. Above that they count only between the
    machine's directory and the file, so that the location of a data set changes nothing.
    """
    directories = split_directories(path.parent)
    match = SECTION_PATTERN.match(path.stem.casefold()) or ID_PATTERN.match(path.stem.casefold())
    fields = match.groupdict("") if match else {}
    unit = fields.get("unit", "")
    labels = [parse_label(fields["label"] if match else path.stem)]
    splits = {fields.get("split", "")}
    root_depth = len(split_directories(root)) if root else len(directories)

    machine_directory: list[str] = []
    for depth, is_date in reversed(list(enumerate(find_dates(directories)))):
        name = directories[depth]
        split = SPLITS.get(name.casefold(), "")
        if not machine_directory or depth >= root_depth - 1:
            splits.add(split)
        if split or is_date:
            continue
        label = parse_label(name)
        if label is not None:
            if not machine_directory or depth >= root_depth:
                labels.append(label)
                splits |= {SPLITS.get(word, "") for word in split_words(name)}
            name = strip_label(name)
        elif not machine_directory and is_unit_directory(name, unit):
            unit = name.casefold()
            continue
        if name:
            machine_directory.insert(0, name)

    year = 2020
    if "section" in unit:
        year = 2021 if path.parent.name.casefold().endswith("_test") else 2022
    return Clip(
        path,
        tuple(machine_directory),
        unit,
        split=next((split for split in ("test", "supplemental", "train") if split in splits), ""),
        label=max((label for label in labels if label is not None), default=None),
        domain=fields.get("domain", ""),
        year=year,
    )


def walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield every visible file below directory in natural order, following each link once."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    paths = sorted(directory.iterdir(), key=lambda path: get_natural_sort_key(path.name))
    for path in sorted(paths, key=Path.is_symlink):
        if path.name.startswith((".", "~$")) or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            yield path
        elif path.name != "test_rename" or not (directory / "test").is_dir():  # the baseline's copy
            yield from walk_files(path, visited)


def split_mimii(clips: list[Clip]) -> list[Clip]:
    """Split raw MIMII as its baseline does: test the faults, and as many of the first normals."""
    raw_clips = {
        clip
        for clip in clips
        if clip.unit and not clip.split and re.fullmatch(r"\d{8}", clip.path.stem)
    }
    remaining = Counter((c.machine_directory, c.unit) for c in raw_clips if c.label == 1)
    split_clips = []
    for clip in clips:
        machine = (clip.machine_directory, clip.unit)
        if clip in raw_clips and machine in remaining:
            is_test = clip.label == 1 or remaining[machine] > 0
            if is_test and clip.label != 1:
                remaining[machine] -= 1
            clip = replace(clip, split="test" if is_test else "train")
        split_clips.append(clip)
    return split_clips


def apply_label_tables(clips: list[Clip], files: Sequence[Path]) -> list[Clip]:
    """Return clips with the labels of any tables among files. An anomalous label wins."""
    tables = [path for path in files if path.suffix.lower() in TABLE_EXTENSIONS]
    for table in tables:
        if table.suffix.lower() != ".csv" and table.with_suffix(".csv") in tables:
            continue  # the spreadsheet from which that CSV file was saved
        labels = load_labels(table, [clip.path for clip in clips])
        clips = [
            replace(clip, label=max(labels[clip.path], clip.label or 0))
            if clip.path in labels
            else clip
            for clip in clips
        ]
    return clips


def find_clips(roots: Sequence[Path], test_only: bool = False) -> tuple[list[Clip], list[Path]]:
    """Return the clips in roots, each once, and the files of unknown type.

    With test_only, a root that has test clips gives only those.
    """
    clips: dict[object, Clip] = {}
    unrecognised_files = []
    seen_paths = set()
    known_extensions = {*DECODERS, *TABLE_EXTENSIONS, *DOCUMENT_EXTENSIONS}
    # Directories that distinguish the roots count too, as in data/normal/fan data/faulty/fan.
    levels = zip(*map(split_directories, roots), strict=False)
    common_names = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    common_root = Path(Path(os.path.abspath(roots[0])).anchor, *common_names)
    for root in roots:
        if not root.exists():
            raise InputError(f"{root}: no such file or directory")
        if root.is_dir():
            files = list(walk_files(root, set()))
            found = [parse_path(f, common_root) for f in files if f.suffix.lower() in DECODERS]
            if not found:
                raise InputError(f"{root}: no recordings in this directory")
            found = split_mimii(apply_label_tables(found, files))
            unrecognised_files += [f for f in files if f.suffix.lower() not in known_extensions]
        else:
            found = [parse_path(root, common_root)]
        if test_only:
            found = [clip for clip in found if clip.split in ("", "test")] or found
        for clip in found:
            # The official baseline copies 2021's two test directories into a third.
            may_be_copy = clip.domain and clip.split == "test"
            key = (clip.machine_directory, clip.path.name) if may_be_copy else clip.path
            resolved_path = clip.path.resolve()
            if resolved_path not in seen_paths and (key not in clips or clip.year == 2021):
                clips[key] = clip
            seen_paths.add(resolved_path)
    return list(clips.values()), unrecognised_files


def describe_unrecognised(paths: Sequence[Path]) -> str:
    """Return a message about files whose extension is not in DECODERS."""
    names = [str(path) for path in paths[:5]]
    if len(paths) > 5:
        names.append("...")
    return f"{len(paths)} files whose extension is not an audio format's: {', '.join(names)}"


def check_unambiguous(clips: Sequence[Clip]) -> None:
    """Raise InputError if unlabelled clips lie in a directory beside one that is labelled normal.

    In fan/normal and fan/worn, the second could be a fault, an operating state or a machine.
    """
    normal_directories = {}  # by parent
    for directory in {clip.path.parent for clip in clips if clip.label == 0}:
        for path in (directory, *directory.parents):
            if parse_label(path.name) == 0 and not strip_label(path.name):
                normal_directories[path.parent] = path
    for directory in sorted({clip.path.parent for clip in clips if clip.label is None}):
        for path in (directory, *directory.parents):
            name = path.name.casefold()
            is_known = name in SPLITS or DATE_PATTERN.fullmatch(name) or parse_label(name) == 0
            if path.parent in normal_directories and not is_known:
                raise InputError(
                    f"{path}: it lies beside {normal_directories[path.parent]}, and its name has"
                    f" no label; rename it {path.name}_normal or {path.name}_faulty"
                )


def group_by_machine(clips: Sequence[Clip], known: Collection[str] = ()) -> dict[str, list[Clip]]:
    """Group clips by machine name. Colliding names get as many directories as distinguish them."""
    name_collisions: dict[str, dict[tuple[str, ...], Clip]] = defaultdict(dict)
    for clip in clips:
        name_collisions[clip.get_machine_name()][clip.machine_directory] = clip
    machines = defaultdict(list)
    for clip in clips:
        others = name_collisions[clip.get_machine_name()].values()
        depth = 1
        while len({other.get_machine_name(depth) for other in others}) < len(others):
            depth += 1
        longer_names = map(clip.get_machine_name, range(len(clip.machine_directory), depth, -1))
        name = next((name for name in longer_names if name in known), clip.get_machine_name(depth))
        machines[name].append(clip)
    return dict(sorted(machines.items()))


def match_machines(clip: Clip, known: Collection[str]) -> tuple[list[str], bool]:
    """Return the known machines that a clip's path allows, and whether it names exactly one."""
    for depth in range(len(clip.machine_directory) or 1, 0, -1):
        name = clip.get_machine_name(depth)
        if name in known:
            return [name], True
        if matches := [other for other in known if other.casefold() == name.casefold()]:
            return matches, len(matches) == 1
    if matches := [n for n in known if n.endswith("/" + name) or n.startswith(name + "/")]:
        return matches, False
    if clip.unit and clip.path.absolute().parent.name.casefold() in SPLITS:
        return [], False  # a DCASE layout states both type and unit, and these are unknown
    for end in range(len(clip.machine_directory) - 1, 0, -1):  # as in fan/abnormal/bearing
        ancestor = replace(clip, machine_directory=clip.machine_directory[:end])
        if ancestor.get_machine_name() in known:
            return [ancestor.get_machine_name()], clip.label is not None
    return [other for other in known if not clip.unit or other.endswith("/" + clip.unit)], False


def find_candidates(
    path: Path | None, name: str | None, known: Collection[str]
) -> tuple[list[str], bool]:
    """Return the machines that a recording may be of, and whether its machine is inferred.

    name is the user's choice, if any. Without it, path decides.
    """
    if name:
        names = [name] if name in known else []
        is_named = True
    elif path:
        # Its own directory's parent is included, so that fan/abnormal/bearing has its label.
        clip = parse_path(path, Path(os.path.abspath(path)).parent.parent.parent)
        names, is_named = match_machines(clip, known)
        name = clip.get_machine_name()
    else:
        names = list(known)
        is_named = False
    if not names:
        raise InputError(f"unknown machine {name}: this run has {', '.join(known)}")
    return names, not is_named
