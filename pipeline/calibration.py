"""Measure a machine before its network is trained, and prepare the clips that fit its scorers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from statistics import median, median_low
from typing import NamedTuple

import torch
from torch import Tensor

from features import SAMPLE_RATE, compensate_gain, fit_normalisation
from pipeline.devices import map_parallel
from pipeline.machines import Machine
from pipeline.profiles import fit_profile
from pipeline.training_data import Segment
from pipeline.windows import DURATION_TOLERANCE
from presets import Settings
from scoring import Pooled, select_rows

type PoolFunction = Callable[[Sequence[Tensor]], Pooled]  # takes spectrograms of one shape
# pool_crops, with its keyword arguments bound for one machine
type CropPooler = Callable[[Sequence[Segment], Sequence[float], int], Iterator["PooledCrops"]]

LOUDER_DB = 7.0  # above the median level, a window is an anomaly
STOPPED_DB = 12.0  # below the median level, the machine is stopped
BATCH_FRAMES = 5000  # on a CPU; a GPU takes eight times as many


class PooledCrops(NamedTuple):
    """A machine's segments, cropped to one length and pooled."""

    seconds: float
    segment_indices: Tensor  # (crops,), ascending
    pooled: Pooled

    def select(self, is_selected: Tensor) -> "PooledCrops":
        """Return the crops of the segments for which is_selected, (segments,), is true."""
        rows = is_selected[self.segment_indices]
        return PooledCrops(self.seconds, self.segment_indices[rows], select_rows(self.pooled, rows))


def sample_spectrograms(segments: Sequence[Segment], max_count: int) -> list[Tensor]:
    """Return the spectrograms of at most max_count evenly spaced segments."""
    return [segment.spectrogram.float() for segment in segments[:: 1 + len(segments) // max_count]]


def create_machine(
    segments: Sequence[Segment], settings: Settings, network: int, slot: int
) -> Machine:
    """Measure a new machine's level and normalisation, and select what its network trains on."""
    level_db = median(segment.level_db for segment in segments)
    spectrograms = sample_spectrograms(segments, 300)
    frames = torch.cat([compensate_gain(x, level_db, settings.gain_db) for x in spectrograms], 1)
    band_offsets, divisor = fit_normalisation(frames, settings.rescale)

    min_seconds = (1 - DURATION_TOLERANCE) * median(segment.seconds for segment in segments)
    keys = [segment.key for segment in segments if segment.seconds >= min_seconds]
    fraction = settings.training.hold_out
    count = max(round(fraction * len(keys)), 2) if fraction else 0
    held_out_keys = {keys[int((index + 0.5) * len(keys) / count)] for index in range(count)}
    network_keys = [segment.key for segment in segments if segment.key not in held_out_keys]
    return Machine(network, slot, level_db, band_offsets, divisor, network_keys=network_keys)


def fit_machine_limits(machine: Machine, segments: Sequence[Segment], settings: Settings) -> None:
    """Set the machine's range of levels, high-band maxima and profile from normal segments."""
    machine.level_range_db = (-STOPPED_DB, LOUDER_DB)
    machine.high_bands_db = torch.empty(0)
    levels_db = sorted(segment.level_db for segment in segments)
    extreme_count = min(len(segments) // 20, 2)  # one or two extreme levels set no limit
    for segment in segments:
        level_db = segment.level_db
        is_extreme = not levels_db[extreme_count] <= level_db <= levels_db[-1 - extreme_count]
        if is_extreme and segment.key not in machine.verified_keys:
            level_db = machine.level_db
        machine.widen_limits(level_db, segment.high_bands_db)
    machine.profile = fit_profile(sample_spectrograms(segments, 200), settings.features)


def fit_frames(x: Tensor, frame_count: int) -> Tensor:
    """Return the first frame_count frames of x, mirrored at the end if a few are missing."""
    missing_count = frame_count - x.shape[1]
    if missing_count > 0:
        return torch.cat([x, x[:, -missing_count:].flip(1)], dim=1)
    return x[:, :frame_count]


def select_lengths(segments: Sequence[Segment], settings: Settings) -> list[float]:
    """Return the lengths that get a scorer: those in settings, and the segments' typical one."""
    lengths = set(settings.lengths)
    typical_seconds = median_low(segment.seconds for segment in segments)
    if all(abs(typical_seconds / length - 1) > DURATION_TOLERANCE for length in lengths):
        lengths.add(round(typical_seconds, 2))
    return sorted(lengths)


def collect_rows(parts: Iterable[Pooled], row_count: int) -> Pooled:
    """Concatenate parts as they arrive. Keeping many small tensors would fragment the heap."""
    pooled: Pooled = []
    start = 0
    for part in parts:
        pooled = pooled or [vectors.new_empty(row_count, vectors.shape[1]) for vectors in part]
        for rows, vectors in zip(pooled, part, strict=True):
            rows[start : start + len(vectors)] = vectors
        start += len(part[0])
    return pooled


def pool_crops(
    segments: Sequence[Segment],
    lengths: Sequence[float],
    min_segments: int,
    *,
    settings: Settings,
    pool_residuals: PoolFunction,
    device: torch.device,
) -> Iterator[PooledCrops]:
    """Crop the segments to each of lengths that min_segments of them fill, and pool the crops."""
    for length in lengths:
        frame_count = settings.features.count_frames(round(length * SAMPLE_RATE))
        positions = [
            (index, crop_index * frame_count)
            for index, segment in enumerate(segments)
            if segment.seconds >= length * (1 - DURATION_TOLERANCE)
            for crop_index in range(max(segment.spectrogram.shape[1] // frame_count, 1))
        ]
        if len({index for index, _ in positions}) < min_segments:
            continue
        count = min(len(positions), max(len(segments), 100))  # more crops of one sound add little
        positions = [positions[index * len(positions) // count] for index in range(count)]
        crops = (
            fit_frames(segments[i].spectrogram[:, start:], frame_count) for i, start in positions
        )
        batch_frames = BATCH_FRAMES if device.type == "cpu" else 8 * BATCH_FRAMES
        if settings.has_large_feature_maps:
            batch_frames //= 8
        batches = batched(crops, max(batch_frames // frame_count, 1))
        pooled = collect_rows(map_parallel(pool_residuals, batches, device), count)
        yield PooledCrops(length, torch.tensor([index for index, _ in positions]), pooled)
