"""Update a trained machine from a few new clips, and keep what it knows about its variation."""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from statistics import median

import torch

from features import FeatureConfig
from pipeline.calibration import CropPooler, PooledCrops, sample_spectrograms
from pipeline.console import log_message
from pipeline.errors import InputError
from pipeline.machines import Machine
from pipeline.profiles import fit_profile
from pipeline.training_data import MIN_SEGMENTS, Segment
from scoring import (
    NEIGHBOUR_COUNT,
    MixtureModel,
    NeighbourModel,
    Pooled,
    Scorer,
    compute_outlier_fence,
    select_rows,
)


def adapt_limits(machine: Machine, segments: Sequence[Segment], features: FeatureConfig) -> None:
    """Move the machine's level and mean spectrum to those of segments."""
    gain_db = median(segment.level_db for segment in segments) - machine.level_db
    machine.level_db += gain_db
    machine.band_offsets = machine.band_offsets + gain_db
    for segment in segments:
        machine.widen_limits(segment.level_db, segment.high_bands_db)
    profile = fit_profile(sample_spectrograms(segments, 200), features)
    machine.profile = machine.profile._replace(
        summary_mean=profile.summary_mean, statistics_mean=profile.statistics_mean
    )


def recentre_scorer(scorer: Scorer, pooled: Pooled) -> Scorer:
    """Return the scorer with its model moved onto the mean of pooled."""
    model = scorer.model
    if isinstance(model, NeighbourModel):
        # One feature's examples are dense, so a shift would move normal clips into their gaps.
        indexes = [
            index._replace(mean=vectors.mean(0).float()) if len(index.mean) > 1 else index
            for index, vectors in zip(model.indexes, pooled, strict=True)
        ]
        return replace(scorer, model=NeighbourModel(indexes))
    if model.mixture is None:
        return scorer
    new_mean = torch.cat(pooled, dim=1).mean(0) * model.feature_scales
    means = model.mixture.means + new_mean - model.mixture.weights @ model.mixture.means
    mixture = model.mixture._replace(means=means)
    return replace(scorer, model=MixtureModel(model.feature_scales, mixture))


def adapt_scorer(scorer: Scorer, crops: PooledCrops) -> Scorer:
    """Recentre a scorer on crops, and raise its thresholds by what they then still score higher."""
    held_out_scores = []
    for index in crops.segment_indices.unique():
        is_held_out = crops.segment_indices == index
        recentred = recentre_scorer(scorer, select_rows(crops.pooled, ~is_held_out))
        held_out_scores.append(recentred.score(select_rows(crops.pooled, is_held_out)))
    scores = torch.cat(held_out_scores)
    scores = scores.clamp(max=compute_outlier_fence(scores))
    standard_error = scores.std() / len(held_out_scores) ** 0.5
    mean_increase = float(scores.mean() + standard_error - scorer.calibration_scores.mean())
    # A new clip exceeds the highest of n scores with probability 1 / (n + 1).
    tail_increase = float(scores.max()) - scorer.threshold(1 / (len(scores) + 1))
    increase = max(mean_increase, tail_increase, 0.0)
    adapted = recentre_scorer(scorer, crops.pooled)
    return replace(adapted, calibration_scores=scorer.calibration_scores + increase)


def add_normal_examples(scorer: Scorer, pooled: Pooled) -> Scorer:
    """Return the scorer with clips that a user has verified as normal. Thresholds are unchanged."""
    if not isinstance(scorer.model, NeighbourModel):
        raise InputError(
            "--from: this run's scorer cannot take single clips; give them together with the"
            " machine's other training clips, or use --adapt"
        )
    # Repeating a clip lets it supply all the neighbours of a similar one.
    pairs = zip(scorer.model.indexes, pooled, strict=True)
    indexes = [index.add_examples(vectors.repeat(NEIGHBOUR_COUNT, 1)) for index, vectors in pairs]
    return replace(scorer, model=NeighbourModel(indexes))


def is_minority(part: Collection[object], whole: Collection[object]) -> bool:
    """Return whether part has fewer than half as many items as whole."""
    return len(part) < len(whole) / 2


def is_addition(machine: Machine, segments: Sequence[Segment]) -> bool:
    """Return whether segments add to a machine's training clips, rather than replace them."""
    has_new_clips = bool({segment.key for segment in segments} - set(machine.scorer_keys))
    is_few = has_new_clips and is_minority(segments, machine.scorer_keys)
    return is_few or len(segments) < MIN_SEGMENTS


def check_refit(known: Set[str], given: Set[str], changed: Set[str], adapt: bool) -> None:
    """Raise InputError unless the given machines suffice for the changed settings, or to adapt."""
    if adapt:
        if unknown_names := given - known:
            raise InputError(
                f"--adapt: this run has no machine {min(unknown_names)}; name the directory of the"
                f" clips as one of {', '.join(known)}"
            )
        changed = changed - {"channel"}
        if changed:
            raise InputError(f"--adapt cannot change {min(changed)}: refit without --adapt first")
    if changed and (missing_names := known - given):
        raise InputError(
            f"changing {min(changed)} refits every machine: add {min(missing_names)} to DATA"
        )


def report_lost_clips(name: str, machine: Machine, segments: Sequence[Segment]) -> None:
    """Print how many of a machine's earlier clips a refit on segments lacks, if any."""
    if lost_keys := set(machine.scorer_keys) - {segment.key for segment in segments}:
        log_message(f"refitting {name} on these clips alone, without {len(lost_keys)} earlier ones")


def adapt_machine(
    name: str,
    machine: Machine,
    segments: Sequence[Segment],
    pool_crops: CropPooler,
    features: FeatureConfig,
) -> str:
    """Make segments the machine's new baseline, as after a moved microphone. Return a report."""
    adapt_limits(machine, segments, features)
    all_crops = pool_crops(segments, list(machine.scorers), MIN_SEGMENTS)
    scorers = {c.seconds: adapt_scorer(machine.scorers[c.seconds], c) for c in all_crops}
    if not scorers:
        raise InputError(f"{name}: --adapt needs clips of {min(machine.scorers):g} s or more")
    machine.scorers = scorers  # a length that these clips do not fill would be out of date
    machine.scorer_keys += [segment.key for segment in segments]
    return f"adapted {name} to {len(segments)} clips, for windows of up to {max(scorers):g} s"


def extend_machine(
    name: str, machine: Machine, segments: Sequence[Segment], pool_crops: CropPooler
) -> str:
    """Add segments to the machine's normal clips, as after a false alarm. Return a report."""
    segments = [segment for segment in segments if segment.key not in machine.scorer_keys]
    for seconds, _, pooled in pool_crops(segments, list(machine.scorers), 1):
        machine.scorers[seconds] = add_normal_examples(machine.scorers[seconds], pooled)
    for segment in segments:
        machine.widen_limits(segment.level_db, segment.high_bands_db)
        machine.scorer_keys.append(segment.key)
        machine.verified_keys.append(segment.key)
    return f"added {len(segments)} clips to {name}, and kept its earlier ones"
