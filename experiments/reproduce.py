"""Reproduce a paper's tables, from download to Markdown. Run it again to resume."""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from experiments import figures, runs, studies
from experiments.download import DATASETS, download_types
from experiments.estimates import estimate_seconds
from experiments.studies import Variant
from pipeline import layouts, plots
from pipeline.console import ArgumentParser, format_duration, log_message, run_command
from pipeline.errors import InputError
from pipeline.files import OutputDirectory
from pipeline.metrics import average_metrics
from pipeline.reports import format_table
from pipeline.settings import apply_changes, get_preset, parse_setting

type RunsByVariant = Mapping[Variant, Sequence[Path]]  # one run directory for each seed

CLIPS_PER_TYPE = 3600  # nominal, for estimates before the download
GIGABYTES_PER_TYPE = 2.2  # the archive and its content
METRIC_TITLES = {
    "auc": "mean AUC",
    "pauc": "mean pAUC",
    "auc_source": "source AUC",
    "paper_hmean_auc": "Hmean AUC",
    "paper_hmean_pauc": "Hmean pAUC",
    "official_hmean": "official",
    "false_alarms": "false alarms",
    "detected": "detected",
}


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = ArgumentParser(__doc__)
    add = parser.add_argument
    add("--study", choices=("udasd", "autoencoders", "ladder"), default="udasd")
    add("--data", type=Path, help="a copy on disk; default: download the paper's DCASE set")
    add("--types", nargs="+", help="machine types, such as bearing; default: all")
    add("--rows", nargs="+", help="rows, such as unified l1 control; default: all")
    add("--preset", choices=("paper", "fast"), default="paper", help="the ladder is always fast")
    add("--seeds", type=int, default=1, help="the number to average over")
    add("--grid", action="store_true", help="add the autoencoders' grid of alpha and C")
    add("--set", metavar="NAME=VALUE", nargs="+", default=[], help="for every training")
    add("--out", type=Path, default=Path("runs/reproduce"))
    args = parser.parse_args(argv)
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if args.study == "ladder":
        args.preset = "fast"
    args.year = 2020 if args.study == "autoencoders" else 2022
    return args


def select_variants(args: argparse.Namespace) -> list[Variant]:
    """Return the rows that args ask for, and those whose networks they reuse."""
    variants = {
        "udasd": studies.list_udasd_variants(args.preset),
        "autoencoders": studies.list_autoencoder_variants(args.grid),
        "ladder": studies.list_ladder_variants(),
    }[args.study]
    known_names = [variant.name for variant in variants]
    names = set(args.rows or known_names)
    if unknown_names := names - set(known_names):
        raise InputError(f"--rows {min(unknown_names)}: the rows are {', '.join(known_names)}")
    names |= {variant.base for variant in variants if variant.name in names}
    return [variant for variant in variants if variant.name in names]


def select_roots(args: argparse.Namespace) -> list[Path]:
    """Return the directories to train and test on. Without --data, they may not exist yet."""
    if args.data:
        return [args.data / name for name in args.types] if args.types else [args.data]
    known_types = DATASETS[args.year].types
    if unknown_types := set(args.types or ()) - set(known_types):
        raise InputError(f"--types {min(unknown_types)}: the types are {', '.join(known_types)}")
    return [Path(f"data/dcase{args.year}", name) for name in args.types or known_types]


def list_assignments(variant: Variant, args: argparse.Namespace) -> list[str]:
    """Return the --set values of a variant."""
    if variant.base:
        return variant.settings.split()
    return ["lengths=10", *variant.settings.split(), *args.set]  # only whole clips are scored


def plan_runs(
    variants: Sequence[Variant], roots: Sequence[Path], args: argparse.Namespace
) -> dict[Variant, dict[Path, list[str]]]:
    """Return each variant's run directories, with train.py's options for each."""
    data_digest = runs.compute_data_digest(roots)
    plan: dict[Variant, dict[Path, list[str]]] = {}
    for variant in variants:
        plan[variant] = {}
        for index in range(args.seeds):
            seed = index + get_preset(variant.model, args.preset).seed
            options = [f"--model={variant.model}", f"--preset={args.preset}", f"--seed={seed}"]
            if variant.base:
                base = next(other for other in variants if other.name == variant.base)
                options = [f"--from={list(plan[base])[index]}"]
            options += [f"--set={assignment}" for assignment in list_assignments(variant, args)]
            directory = runs.get_run_directory(args.out, variant.model, data_digest, options)
            plan[variant][directory] = options
    return plan


def report_estimate(
    pending: Sequence[Variant],
    variants: Sequence[Variant],
    clip_count: int,
    args: argparse.Namespace,
) -> None:
    """Print how long the pending variants take on this hardware."""
    seconds = 0.0
    for variant in pending:
        lineage = [other for other in variants if other.name == variant.base] + [variant]
        assignments = [item for member in lineage for item in list_assignments(member, args)]
        changes = dict(map(parse_setting, assignments))
        settings = apply_changes(get_preset(variant.model, args.preset), changes)
        seconds += args.seeds * estimate_seconds(settings, clip_count, not variant.base)
    log_message(
        f"{len(pending) * args.seeds} runs: about {format_duration(seconds)} on this hardware"
    )


def download_data(
    roots: Sequence[Path], variants: Sequence[Variant], args: argparse.Namespace
) -> None:
    """State the space and time needed, and download whichever of roots are missing."""
    missing_types = [root.name for root in roots if not root.exists()]
    needed_gigabytes = GIGABYTES_PER_TYPE * len(missing_types)
    free_gigabytes = shutil.disk_usage(".").free / 1e9
    log_message(f"needs about {needed_gigabytes:.1f} GB of disk, of {free_gigabytes:.0f} GB free")
    report_estimate(variants, variants, CLIPS_PER_TYPE * len(roots), args)
    download_types(DATASETS[args.year], missing_types, roots[0].parent)


def format_results(finished: RunsByVariant, year: int | None, is_whole_set: bool) -> list[str]:
    """Return the overall table and each type's. year is that of the official data, if used."""
    overall_rows = []
    type_rows = []
    for variant, directories in finished.items():
        trials_by_seed = [runs.load_trials(directory) for directory in directories]
        by_seed = [runs.compute_percentages(trials) for trials in trials_by_seed]
        mean = average_metrics(by_seed)
        cells = {key: f"{mean[key]:.1f}" for key in METRIC_TITLES if key in mean}
        if len(by_seed) > 1:
            cells["auc"] += f" ± {stdev(metrics['auc'] for metrics in by_seed):.1f}"
        cells["auc"] += " [{:.1f}, {:.1f}]".format(*runs.bootstrap_auc(trials_by_seed))
        if year == 2022 and is_whole_set:
            cells["published"] = studies.UDASD_PUBLISHED.get(variant.name, "")
        overall_rows.append([variant.title, *cells.values()])

        types = [name.removesuffix(" auc") for name in mean if name.endswith(" auc")]
        published = studies.PUBLISHED_BY_TYPE.get(year or 0, {}).get(variant.name, {})
        type_rows.append([variant.title])
        for name in types:
            cell = f"{mean[f'{name} auc']:.1f} / {mean[f'{name} pauc']:.1f}"
            type_rows[-1].append(
                f"{cell} (published {published[name]})" if name in published else cell
            )
    return [
        format_table([["%", *(METRIC_TITLES.get(key, key) for key in cells)], *overall_rows]),
        "± is the deviation over seeds; brackets hold a 95% bootstrap interval over test clips.",
        format_table([["AUC / pAUC", *types], *type_rows]),
    ]


def format_costs(finished: RunsByVariant) -> str:
    """Return the table of each variant's time and memory, beside the second paper's."""
    rows = [["", "training, s", "inference, s", "peak MB of each", "published: the same three"]]
    for variant, directories in finished.items():
        costs = [runs.load_costs(directory) for directory in directories]
        seconds = [f"{fmean(c[name].seconds for c in costs):.0f}" for name in costs[0]]
        memory = " / ".join(f"{cost.megabytes:.0f}" for cost in costs[0].values())
        rows.append(
            [variant.title, *seconds, memory, studies.PUBLISHED_COSTS.get(variant.name, "")]
        )
    return format_table(rows)


def format_report(finished: RunsByVariant, roots: Sequence[Path], args: argparse.Namespace) -> str:
    """Return the Markdown report of the variants that are finished."""
    clips, _ = layouts.find_clips(roots)
    train_count = sum(clip.split in ("", "train") and clip.label != 1 for clip in clips)
    test_count = len(runs.load_trials(next(iter(finished.values()))[0]))
    # Published figures compare only with the official development set of their year.
    is_official = not args.data or (
        args.year == 2022
        and all(clip.year == 2022 and clip.domain for clip in clips)
        and test_count == 600 * len({clip.machine_directory for clip in clips})
    )
    is_whole_set = {clip.machine_directory[-1] for clip in clips} == {*DATASETS[args.year].types}
    first_seed = get_preset(next(iter(finished)).model, args.preset).seed
    parts = [
        f"# {args.study}, {args.preset} preset",
        f"{runs.describe_environment()}; seeds {list(range(first_seed, first_seed + args.seeds))};"
        f" {', '.join(root.resolve().name for root in roots)}: {train_count} training and"
        f" {test_count} test clips",
        *format_results(finished, args.year if is_official else None, is_whole_set),
    ]
    if args.study == "autoencoders":
        parts.append(format_costs(finished))
    return "\n\n".join(parts) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a study, and return the exit status."""
    args = parse_args(argv)
    variants = select_variants(args)
    roots = select_roots(args)
    output_directory = OutputDirectory(args.out)
    report_name = f"{args.study}_{args.preset}.md"
    output_directory.check_replaceable([report_name])
    needs_download = not args.data and not all(root.exists() for root in roots)
    if needs_download:
        download_data(roots, variants, args)

    plan = plan_runs(variants, roots, args)
    pending = [variant for variant in variants if not all(map(runs.is_finished, plan[variant]))]
    if pending and not needs_download:
        report_estimate(pending, variants, len(layouts.find_clips(roots)[0]), args)
    finished = {}
    for variant in variants:
        for directory, options in plan[variant].items():
            if not runs.is_finished(directory):
                log_message(f"== {variant.title}: {directory}")
                runs.run_variant(directory, roots, options)
        finished[variant] = list(plan[variant])
        if variant in pending or variant == variants[-1]:
            report = format_report(finished, roots, args)
            output_directory.replace_outputs({report_name: report})
    print(report)

    runs_by_name = {variant.name: directories[0] for variant, directories in finished.items()}
    prefix = f"{args.study}_{args.preset}"
    if "unified" in runs_by_name and plots.check_matplotlib():
        pictures = figures.draw_paper_figures(runs_by_name, roots)
        files = {f"{prefix}_{name}.png": picture for name, picture in pictures}
        output_directory.replace_outputs(files)
    log_message(f"wrote {args.out / report_name}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
