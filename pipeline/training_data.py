"""Load each machine's normal recordings as spectrograms, and report what is excluded."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from features import FeatureConfig, compute_band_centres, log_mel
from pipeline import layouts
from pipeline.console import Progress, log_message
from pipeline.decoding import ArraySource, AudioStream, Samples, Source, open_source
from pipeline.devices import CPU, map_parallel
from pipeline.errors import InputError
from pipeline.files import compute_digest, compute_file_digest
from pipeline.observations import find_cutoff_band, observe_window, resample_window
from pipeline.windows import DURATION_TOLERANCE, split_windows
from presets import Settings

# A path, several paths, or each machine's paths or arrays by its name.
type TrainingInput = str | Path | Sequence[str | Path] | Mapping[str, Any]
type SegmentsByMachine = dict[str, list[Segment]]  # each in time order

MIN_SEGMENTS = 5
MAX_HOURS = 100  # of training sound; the DCASE 2022 development set has 58
DEAD_CHANNEL_DB = 25  # below another channel
STOPBAND_DB = 40  # below the median band
QUANTISATION_FLOOR_DB = 15  # above one step; noise with dither reaches 8 in a Mel band


class TrainingSource(NamedTuple):
    """A recording of normal sound."""

    source: Source
    name: str  # for messages
    is_target_domain: bool = False  # DCASE marks these as unlike the rest, and normal


class Segment(NamedTuple):
    """A clip, or one window of a longer recording."""

    spectrogram: Tensor  # (bands, frames); float16 halves the memory, with errors of 0.03 dB
    seconds: float
    level_db: float
    high_bands_db: Tensor
    key: str  # the recording's digest, and the window's index
    origin: str  # the same, for messages
    is_target_domain: bool


class LoadResult(NamedTuple):
    """A recording's usable segments, and the first problem with the rest."""

    segments: list[Segment]
    problem: str


class TrainingSources(NamedTuple):
    """Each machine's recordings, and descriptions of the files that are not trained on."""

    by_machine: dict[str, list[TrainingSource]]
    exclusions: list[str]


def find_sources(data: TrainingInput, rate: int | None, known: Iterable[str]) -> TrainingSources:
    """Resolve data into machines. rate is that of any arrays; known are a run's machine names."""
    if isinstance(data, Mapping):
        return TrainingSources({name: list_sources(name, data[name], rate) for name in data}, [])
    roots = [Path(data)] if isinstance(data, str | Path) else [Path(root) for root in data]
    clips, unrecognised_files = layouts.find_clips(roots)
    candidates = [clip for clip in clips if clip.split in ("", "train")]
    layouts.check_unambiguous(candidates)
    normal_clips = [clip for clip in candidates if clip.label != 1]
    if not normal_clips:
        raise InputError(f"{roots[0]}: no normal training clips, only test clips or anomalies")

    by_machine = {
        name: [TrainingSource(c.path, str(c.path), c.domain == "target") for c in machine_clips]
        for name, machine_clips in layouts.group_by_machine(normal_clips, set(known)).items()
    }
    counts = Counter(clip.split for clip in clips if clip.split not in ("", "train"))
    counts["anomalous"] = len(candidates) - len(normal_clips)
    exclusions = [f"{count} {kind} clips" for kind, count in sorted(counts.items()) if count]
    if unrecognised_files:
        exclusions.append(layouts.describe_unrecognised(unrecognised_files))
    return TrainingSources(by_machine, exclusions)


def list_sources(name: str, recordings: Any, rate: int | None) -> list[TrainingSource]:
    """Return one machine's recordings, given as a path, an array, or a list of either."""
    if not isinstance(recordings, list | tuple):
        recordings = [recordings]
    sources = []
    for index, recording in enumerate(recordings):
        if isinstance(recording, str | Path) and Path(recording).is_file():
            if layouts.parse_path(Path(recording)).label == 1:
                raise InputError(f"{recording}: it is labelled as anomalous, so it cannot train")
            sources.append(TrainingSource(Path(recording), str(recording)))
        elif isinstance(recording, str | Path):
            for found in find_sources(recording, rate, ()).by_machine.values():
                sources += found
        elif rate:
            sources.append(TrainingSource(ArraySource(recording, rate), f"{name}[{index}]"))
        else:
            raise InputError("an array of samples needs its rate")
    if not sources:
        raise InputError(f"{name}: no recordings")
    return sources


def is_empty_above(band: int, spectrum_db: Tensor, quantisation_step: float) -> bool:
    """Return whether (bands,) holds only a filter's leakage or quantisation noise above band.

    A machine's own spectrum can also fall steeply, above a resonance, but not so far.
    """
    floor_db = 20 * math.log10(quantisation_step) + QUANTISATION_FLOOR_DB
    leakage_db = float(spectrum_db[:band].median()) - STOPBAND_DB
    return float(spectrum_db[band:].median()) < max(floor_db, leakage_db)


def measure_bandwidth(sources: Sequence[TrainingSource], channel: int) -> float:
    """Return the frequency in Hz at which most of a sample of sources end, at most 8000."""
    config = FeatureConfig(centred=False)
    hz = compute_band_centres(config).tolist()
    bandwidths = []
    for item in sources[:: 1 + len(sources) // 7]:
        with suppress(InputError), open_source(item.source) as stream:  # reported when loading
            window = next(split_windows(stream, channel, (1, 3)))
            spectrum_db = log_mel(torch.from_numpy(resample_window(window)), config).mean(1)
            band = find_cutoff_band(spectrum_db)
            cutoff_hz = config.top_hz
            if band is not None and is_empty_above(band, spectrum_db, window.quantisation_step):
                cutoff_hz = hz[band]
            bandwidths.append(min(window.rate / 2, cutoff_hz))
    return median(bandwidths) if bandwidths else config.top_hz


def select_top_hz(sources: TrainingSources, settings: Settings) -> float:
    """Return settings' top_hz, or a lower one if any machine's recordings do not reach it."""
    top_hz = settings.features.top_hz
    for name, machine_sources in sources.by_machine.items():
        bandwidth = measure_bandwidth(machine_sources, settings.channel)
        if bandwidth < min(top_hz, 7200):
            top_hz = round(0.9 * bandwidth, -2)
            log_message(f"{name} has sound up to {bandwidth:.0f} Hz: using top_hz={top_hz:.0f}")
    return top_hz


def reject_dead_channel(stream: AudioStream) -> AudioStream:
    """Return the stream, made to raise InputError if channel 0 is much quieter than another."""

    def check_blocks() -> Iterator[Samples]:
        for index, block in enumerate(stream.blocks):
            if index == 0 and block.shape[1] > 1:
                levels = block[: 2 * stream.rate].std(0)
                if levels[0] < levels.max() * 10 ** (-DEAD_CHANNEL_DB / 20):
                    raise InputError(
                        f"silent: channel 0 is over {DEAD_CHANNEL_DB} dB below channel"
                        f" {levels.argmax()}; use --channel {levels.argmax()}"
                    )
            yield block

    return stream._replace(blocks=check_blocks())


def load_source(item: TrainingSource, settings: Settings, check_channel: bool) -> LoadResult:
    """Cut one recording into segments."""
    segments = []
    problem = ""
    try:
        with open_source(item.source) as stream:
            if isinstance(item.source, Path):
                digest = compute_file_digest(item.source)
            else:
                digest = compute_digest(np.asarray(item.source.samples).tobytes())
            if check_channel:
                stream = reject_dead_channel(stream)
            windows = split_windows(stream, settings.channel, settings.lengths, overlap=False)
            for index, window in enumerate(windows):
                origin = f"{item.name} at {window.start:.0f} s" if index else item.name
                if window.seconds < min(settings.lengths) * (1 - DURATION_TOLERANCE):
                    continue
                try:
                    observation = observe_window(window, settings.features, CPU)
                except InputError as error:
                    problem = problem or f"{origin}: {error}"
                    continue
                segments.append(
                    Segment(
                        observation.spectrogram.half(),
                        observation.seconds,
                        observation.level_db,
                        observation.high_bands_db,
                        f"{digest}:{index}",
                        origin,
                        item.is_target_domain,
                    )
                )
    except InputError as error:
        return LoadResult([], f"{item.name}: {error}")
    return LoadResult(segments, problem)


def consolidate_storage(results: Iterable[LoadResult]) -> Iterator[LoadResult]:
    """Copy spectrograms into large shared tensors. Thousands of small ones fragment the heap."""
    for chunk in batched(results, 64):
        tensors = [segment.spectrogram.T for result in chunk for segment in result.segments]
        views = iter(torch.cat(tensors).split([len(x) for x in tensors]) if tensors else ())
        for segments, problem in chunk:
            copies = [
                item._replace(spectrogram=next(views).T, high_bands_db=item.high_bands_db.clone())
                for item in segments
            ]
            yield LoadResult(copies, problem)


def load_segments(
    sources: TrainingSources, settings: Settings, check_channel: bool, min_counts: Mapping[str, int]
) -> tuple[SegmentsByMachine, int]:
    """Return each machine's segments, and the number of unusable recordings.

    A machine needs MIN_SEGMENTS, unless min_counts gives it another number.
    """
    names = [name for name, items in sources.by_machine.items() for _ in items]
    items = [item for items in sources.by_machine.values() for item in items]
    load = partial(load_source, settings=settings, check_channel=check_channel)
    results = consolidate_storage(map_parallel(load, items))

    segments_by_machine: SegmentsByMachine = {name: [] for name in sources.by_machine}
    problems: dict[str, list[str]] = {name: [] for name in sources.by_machine}
    seen_keys = set()
    unusable_count = 0
    duplicate_count = 0
    total_seconds = 0.0
    progress = Progress("reading", len(items), quiet=True)
    for index, (name, (segments, problem)) in enumerate(zip(names, results, strict=True)):
        if problem:
            problems[name].append(problem)
        if not segments:
            unusable_count += 1
        elif (name, segments[0].key) in seen_keys:  # a copy would lower the threshold
            duplicate_count += 1
        else:
            seen_keys.add((name, segments[0].key))
            segments_by_machine[name] += segments
            total_seconds += sum(segment.seconds for segment in segments)
        if total_seconds > MAX_HOURS * 3600:
            raise InputError(f"too much sound: the limit for training is {MAX_HOURS} hours")
        progress.update(index + 1)

    for name, segments in segments_by_machine.items():
        min_count = min_counts.get(name, MIN_SEGMENTS)
        if len(segments) < min_count:
            example = problems[name][0] if problems[name] else sources.by_machine[name][0].name
            raise InputError(
                f"too few clips of {name}: {len(segments)}; it needs {min_count} different"
                f" clips, or {min_count * max(settings.lengths):.0f} s ({example})"
            )
    for name, segments in segments_by_machine.items():
        minutes = sum(segment.seconds for segment in segments) / 60
        log_message(f"found {name}: {len(segments)} clips, {minutes:.1f} minutes")
    exclusions = [*sources.exclusions, *(item for items in problems.values() for item in items)]
    if duplicate_count:
        exclusions.append(f"{duplicate_count} copies of other files")
    for exclusion in exclusions:
        log_message(f"left out {exclusion}")
    return segments_by_machine, unusable_count
