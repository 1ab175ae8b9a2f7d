"""The rules by which each year of the DCASE challenge, and the UD-ASD paper, combine AUCs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, harmonic_mean
from sys import float_info
from typing import Any, NamedTuple

MAX_FPR = 0.1  # pAUC covers false-positive rates up to this


class Trial(NamedTuple):
    """One labelled clip's result."""

    machine: str
    year: int  # whose rule applies: 2020, 2021, or 2022 for every later year
    domain: str  # "source", "target" or ""
    label: int
    score: float
    decision: int


type AucFunction = Callable[[Sequence[int], Sequence[float], float], float]


def get_machine_type(name: str) -> str:
    """Return "fan" for "fan/id_02". A plain directory's machine is its own type."""
    return name.rpartition("/")[0] or name


def has_both_labels(trials: Sequence[Trial]) -> bool:
    """Return whether trials have an AUC."""
    return len({trial.label for trial in trials}) == 2


def compute_rates(trials: Sequence[Trial]) -> dict[str, float]:
    """Return the flagged fractions of the normal clips, also by domain, and of the anomalies."""
    normal_trials = [trial for trial in trials if not trial.label]
    groups = {"false_alarms": normal_trials, "detected": [t for t in trials if t.label]}
    for domain in ("source", "target"):
        groups[f"false_alarms_{domain}"] = [t for t in normal_trials if t.domain == domain]
    return {name: fmean(t.decision for t in group) for name, group in groups.items() if group}


def summarise_machine(
    trials: Sequence[Trial], compute_auc: AucFunction
) -> tuple[dict[str, float], list[float]]:
    """Return one machine's metrics, and those that its year's official score combines."""

    def compute_area(subset: Sequence[Trial], max_fpr: float = 1.0) -> float:
        return compute_auc([t.label for t in subset], [t.score for t in subset], max_fpr)

    metrics = {"auc": compute_area(trials), "pauc": compute_area(trials, MAX_FPR)}
    metrics |= compute_rates(trials)
    is_within_domains = trials[0].year == 2021
    official_parts = []
    for domain in ("source", "target"):
        # From 2022, a domain's normal clips are ranked against the anomalies of both domains.
        subset = [t for t in trials if t.domain == domain or (t.label and not is_within_domains)]
        if has_both_labels(subset):
            metrics[f"auc_{domain}"] = compute_area(subset)
            official_parts.append(metrics[f"auc_{domain}"])
            if is_within_domains:
                metrics[f"pauc_{domain}"] = compute_area(subset, MAX_FPR)
                official_parts.append(metrics[f"pauc_{domain}"])
    if not official_parts:
        return metrics, [metrics["auc"], metrics["pauc"]]
    if not is_within_domains:
        official_parts.append(metrics["pauc"])
    return metrics, official_parts


def compute_hmean(values: Sequence[float]) -> float:
    """Return the harmonic mean, with each value floored at machine epsilon."""
    return harmonic_mean([max(value, float_info.epsilon) for value in values])


def average_metrics(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


def summarise_trials(trials: Sequence[Trial], compute_auc: AucFunction) -> dict[str, Any]:
    """Return the metrics of each machine, each type and all; or {} if no machine has an AUC."""
    trials_by_machine = defaultdict(list)
    for trial in trials:
        trials_by_machine[trial.machine].append(trial)
    machines = {}
    rows_by_type = defaultdict(list)
    official_parts = []
    for name, machine_trials in sorted(trials_by_machine.items()):
        if has_both_labels(machine_trials):
            machines[name], parts = summarise_machine(machine_trials, compute_auc)
            rows_by_type[get_machine_type(name)].append(machines[name])
            official_parts += parts
    if not machines:
        return {}

    types = {name: average_metrics(rows) for name, rows in rows_by_type.items()}
    overall = average_metrics(list(types.values())) | compute_rates(trials)
    # UD-ASD's Hmean is not the official score: it averages each type's machines first.
    aucs = [row["auc"] for row in types.values()]
    paucs = [row["pauc"] for row in types.values()]
    overall["paper_hmean_auc"] = compute_hmean(aucs)
    overall["paper_hmean_pauc"] = compute_hmean(paucs)
    overall["paper_hmean"] = compute_hmean(aucs + paucs)
    if any(trial.year > 2020 for trial in trials):  # 2020 has only the means for each type
        overall["official_hmean"] = compute_hmean(official_parts)
    return {"machines": machines, "types": types, "overall": overall}
