"""Find training clips that are probably faulty. Sound that recurs is a normal state instead."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.calibration import PooledCrops
from pipeline.training_data import Segment
from scoring import (
    FOLD_COUNT,
    Pooled,
    ScoringConfig,
    compute_feature_scales,
    compute_outlier_fence,
    cross_validate,
)

FAULTY_FENCE_MULTIPLE = 4.0  # normal clips with unusual background noise reach about 3.5
# A sound is a normal state if it occurs in this many separate stretches, or this many clips.
RECURRING_STRETCHES = 4
RECURRING_CLIPS = 8
SIMILARITY_RATIO = 0.9  # of a clip's distance from the median


def is_recurring(deviations: Tensor, index: int) -> bool:
    """Return whether row index of (clips, features), in time order, resembles enough others."""
    distances = (deviations - deviations[index]).norm(dim=1)
    similar = (distances < SIMILARITY_RATIO * deviations[index].norm()).nonzero()[:, 0]
    stretch_count = 1 + int((similar.diff() > 1).sum())
    return stretch_count >= RECURRING_STRETCHES or len(similar) >= RECURRING_CLIPS


def detect_contamination(pooled: Pooled, config: ScoringConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Return each clip's outlier score, whether it is far out, and whether it must be faulty."""
    if config.scorer == "knn":
        config = replace(config, scorer="gmm", components=1)
    vectors = torch.cat(pooled, dim=1) * compute_feature_scales(pooled, config)
    deviations = vectors - vectors.median(0).values
    is_suspect = torch.zeros(len(vectors), dtype=torch.bool)
    suspect_count = min(config.suspects, len(vectors) // 10)
    is_suspect[deviations.norm(dim=1).topk(suspect_count).indices] = True

    # Clips with one fault would each look normal to a model that holds the others.
    folds = torch.where(is_suspect, -1, torch.arange(len(vectors)) % FOLD_COUNT)
    scores = cross_validate(pooled, folds, config, seed=0)[:, 0]
    is_far = scores > compute_outlier_fence(scores)
    for index in is_far.nonzero()[:, 0].tolist():
        is_far[index] = not is_recurring(deviations, index)
    is_very_far = scores > compute_outlier_fence(scores, FAULTY_FENCE_MULTIPLE)
    return scores, is_far, is_far & is_very_far & is_suspect


def screen_segments(
    name: str,
    segments: Sequence[Segment],
    crops: Sequence[PooledCrops],
    is_verified_normal: Tensor,
    config: ScoringConfig,
) -> tuple[Tensor, str]:
    """Return which segments to keep, (segments,), and a report of the least typical ones."""
    # Use the length that covers the most sound.
    _, indices, pooled = max(crops, key=lambda c: c.seconds * len(c.segment_indices.unique()))
    scores, is_far, is_faulty = detect_contamination(pooled, config)
    is_kept = torch.ones(len(segments), dtype=torch.bool)
    is_kept[indices[is_faulty]] = False
    is_kept |= is_verified_normal

    listed_rows = {*scores.topk(1 + min(len(scores) // 10, 4)).indices.tolist()}
    listed_rows |= {*is_far.nonzero()[:, 0].tolist()}
    origins = []
    for row in sorted(listed_rows, key=lambda row: -float(scores[row])):
        origin = segments[int(indices[row])].origin
        origins.append(f"{origin} (far out)" if is_far[row] else origin)
    report = f"least like the rest of {name}: {', '.join(dict.fromkeys(origins))}"
    if excluded := [item.origin for item, kept in zip(segments, is_kept, strict=True) if not kept]:
        report += "; taken for faulty and left out (--set suspects=0 keeps them): "
        report += ", ".join(excluded)
    return is_kept, report
