"""Format verdicts and metrics: scores.csv, the challenge's submission files, and tables."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.console import escape_controls, log_message
from pipeline.files import compute_file_digest, sanitise_file_name
from pipeline.layouts import Clip
from pipeline.machines import Machine
from pipeline.metrics import Trial, get_machine_type
from pipeline.verdicts import Verdict

DEPARTURE_COLUMNS = ["db", "start_s", "end_s", "hz", "low_hz", "high_hz"]
COLUMNS = ["path", "machine", "score", "threshold", "decision", "label", "status", "inferred"]
COLUMNS += ["reason", *DEPARTURE_COLUMNS, "intervals", "notes", "level_db", "in_metrics"]
METRIC_TITLES = {
    "auc": "AUC",
    "pauc": "pAUC",
    "auc_source": "source AUC",
    "auc_target": "target AUC",
    "false_alarms": "false alarms",
    "detected": "detected",
}


class Result(NamedTuple):
    """A recording and its verdict."""

    clip: Clip
    verdict: Verdict


def select_trials(results: Sequence[Result], machines: Collection[Machine]) -> dict[Clip, Trial]:
    """Return the labelled results that may count in the metrics, and report those that may not."""
    keys = (key for machine in machines for key in machine.scorer_keys + machine.network_keys)
    training_digests = {key.partition(":")[0] for key in keys}
    judged = [item for item in results if item.verdict.status == "ok"]
    labelled = [item for item in judged if item.clip.label is not None]
    has_named_machines = any(not verdict.inferred for _, verdict in labelled)
    trials = {}
    exclusions: Counter[str] = Counter()
    for clip, verdict in labelled:
        assert clip.label is not None and verdict.score is not None
        if verdict.inferred and has_named_machines:
            exclusions["name no machine of this run"] += 1
        elif not clip.label and compute_file_digest(clip.path) in training_digests:
            exclusions["were trained on"] += 1
        else:
            name = f"{verdict.machine} (inferred)" if verdict.inferred else verdict.machine
            decision = int(bool(verdict.decision))
            trials[clip] = Trial(name, clip.year, clip.domain, clip.label, verdict.score, decision)
    for cause, count in exclusions.items():
        log_message(f"{count} clips {cause}, so the metrics leave them out")
    return trials


def escape_cell(text: str, prefix: str = "'") -> str:
    """Add prefix where a spreadsheet would read text as a formula, a number or a date."""
    is_formula = re.match(r"\s*[=+\-@]", text)
    is_number = re.fullmatch(r"\d[\d\s.,:/%eE+-]*", text)
    return prefix + text if is_formula or is_number else text


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as CSV text. None becomes an empty cell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_scores(results: Sequence[Result], trials: Collection[Clip]) -> str:
    """Return the content of scores.csv."""
    rows: list[Iterable[object]] = [COLUMNS]
    for clip, verdict in results:
        cells: dict[str, object] = {
            "path": escape_cell(clip.path.as_posix(), "./"),
            "machine": escape_cell(verdict.machine),
            "score": verdict.score,
            "threshold": verdict.threshold,
            "label": clip.label,
            "status": verdict.status,
            "inferred": int(verdict.inferred),
            "in_metrics": int(clip in trials),
            "intervals": verdict.format_intervals(),
            "notes": "; ".join(verdict.notes),
        }
        if verdict.decision is not None and verdict.level_db is not None:
            cells["decision"] = int(verdict.decision)
            cells["level_db"] = round(verdict.level_db, 2)
        if verdict.departure:
            cells["reason"] = str(verdict.departure)
            for column, value in zip(DEPARTURE_COLUMNS, verdict.departure[1:], strict=True):
                cells[column] = round(value, 2)
        rows.append([cells.get(column) for column in COLUMNS])
    text = format_csv(rows)
    return text if text.isascii() else "\ufeff" + text  # Excel needs this mark to read UTF-8


def format_submission(results: Sequence[Result]) -> dict[str, str]:
    """Return the challenge's files by name. One that would lack a row is omitted."""
    sections = defaultdict(list)
    for result in results:
        clip, verdict = result
        if clip.unit and clip.split == "test":
            machine = verdict.machine
            if verdict.inferred or not machine:
                machine = clip.get_machine_name()
            suffix = {2020: "", 2021: f"_{clip.domain}_test", 2022: "_test"}[clip.year]
            sections[sanitise_file_name(machine) + suffix].append(result)
    files = {}
    for name, section in sections.items():
        section.sort(key=lambda result: result.clip.path.name)
        file_names = [escape_cell(clip.path.name) for clip, _ in section]
        has_duplicates = len(set(file_names)) < len(file_names)  # as raw MIMII has
        if has_duplicates or any(verdict.status != "ok" for _, verdict in section):
            continue
        scores = [verdict.score for _, verdict in section]
        files[f"anomaly_score_{name}.csv"] = format_csv(zip(file_names, scores, strict=True))
        if section[0].clip.year > 2020:
            decisions = [int(bool(verdict.decision)) for _, verdict in section]
            rows = zip(file_names, decisions, strict=True)
            files[f"decision_result_{name}.csv"] = format_csv(rows)
    return files


def format_outputs(
    results: Sequence[Result], trials: Collection[Clip], metrics: Mapping[str, Any]
) -> dict[str, str | bytes]:
    """Return the content of each text file that evaluate.py writes, by its relative path."""
    files: dict[str, str | bytes] = {
        "scores.csv": format_scores(results, trials),
        "metrics.json": json.dumps(metrics, indent=2),
    }
    return files | {f"submission/{name}": text for name, text in format_submission(results).items()}


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return an aligned Markdown table. The first row is its header."""
    cells = [[escape_controls(cell).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    lines.insert(1, "|" + "|".join("-" * (width + 2) for width in widths) + "|")
    return "\n".join(lines)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Return the table that evaluate.py prints for labelled clips."""
    overall = metrics["overall"]
    keys = [key for key in METRIC_TITLES if key in overall]
    named_rows = dict(metrics["machines"])
    machine_counts = Counter(map(get_machine_type, metrics["machines"]))
    for machine_type, row in metrics["types"].items():
        if machine_counts[machine_type] > 1:
            named_rows[f"{machine_type}, mean"] = row
    rows = [["machine (%)", *(METRIC_TITLES[key] for key in keys)]]
    for name, row in [*named_rows.items(), ("mean of types", overall)]:
        rows.append([name, *(f"{100 * row[key]:.1f}" if key in row else "" for key in keys)])
    titles = {
        "official_hmean": "the challenge's score",
        "paper_hmean_auc": "UD-ASD's Hmean AUC",
        "paper_hmean_pauc": "and pAUC",
    }
    means = [f"{title} {100 * overall[key]:.1f}" for key, title in titles.items() if key in overall]
    return f"{format_table(rows)}\n\nHarmonic means: {', '.join(means)}"
