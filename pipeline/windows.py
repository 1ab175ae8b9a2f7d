"""Cut a stream of samples into windows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.decoding import DEFAULT_STEP, AudioStream, Samples
from pipeline.errors import InputError

DURATION_TOLERANCE = 0.02  # codecs pad and trim, so this close to a window's length is one window
SETTLING_TIME_CONSTANTS = np.geomspace(0.004, 1.0, 9)  # seconds


class Window(NamedTuple):
    """A part of one channel of a recording."""

    start: float  # seconds into the recording
    samples: Samples
    rate: int
    quantisation_step: float = DEFAULT_STEP

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def end(self) -> float:
        return self.start + self.seconds


def count_padding(samples: Samples, rate: int) -> int:
    """Return the number of leading zeros, if they last from 10 ms to half a second, or else 0."""
    zero_count = int(np.argmax(samples[: rate // 2 + 1] != 0)) if len(samples) else 0
    return zero_count if zero_count >= rate // 100 else 0


def remove_settling(samples: Samples, rate: int) -> Samples:
    """Subtract the decaying offset with which some microphones start, if samples have one."""
    head = samples[: 2 * rate]
    if len(head) < rate // 2:
        return samples
    initial_offset = np.median(head[: rate // 100]) - head[len(head) // 2 :].mean()
    if not abs(initial_offset) > 4 * head[-rate // 4 :].std() > 0:
        return samples
    times = np.arange(len(samples)) / rate
    decays = np.exp(-times[:, None] / SETTLING_TIME_CONSTANTS)
    basis = np.column_stack([decays, np.ones_like(times)])
    coefficients = np.linalg.lstsq(basis, np.nan_to_num(samples))[0]
    return np.asarray(samples - decays @ coefficients[:-1], np.float32)


def read_channel(stream: AudioStream, channel: int, head_seconds: float) -> Iterator[Samples]:
    """Yield one channel in blocks, with settling removed from the first head_seconds."""
    blocks = stream.select_channel(channel)
    head_size = round(head_seconds * stream.rate)
    head = np.empty(0, np.float32)
    for block in blocks:
        head = np.concatenate([head, block])
        if len(head) >= head_size:
            break
    start = count_padding(head, stream.rate)
    settled = remove_settling(head[start:head_size], stream.rate)
    yield np.concatenate([head[:start], settled, head[head_size:]])
    yield from blocks


def slide_windows(
    stream: AudioStream, channel: int, seconds: float, hop_seconds: float
) -> Iterator[Window]:
    """Yield the most recent seconds of the stream, every hop_seconds."""
    size = round(seconds * stream.rate)
    hop = max(round(hop_seconds * stream.rate), 1)
    buffer = np.empty(0, np.float32)
    buffer_start = 0  # the index in the stream of buffer[0]
    start = 0
    for block in read_channel(stream, channel, seconds):
        buffer = np.concatenate([buffer, block])
        while start + size <= buffer_start + len(buffer):
            samples = buffer[start - buffer_start :][:size]
            yield Window(start / stream.rate, samples, stream.rate, stream.quantisation_step)
            start += hop
        consumed = min(start - buffer_start, len(buffer))
        buffer = buffer[consumed:]
        buffer_start += consumed


def split_windows(
    stream: AudioStream, channel: int, lengths: Sequence[float], overlap: bool = True
) -> Iterator[Window]:
    """Cover a recording with windows of the longest of lengths, in seconds, that it fills.

    The last window ends with the recording. With overlap it extends backwards to its full length.
    """
    rate = stream.rate
    size = round(max(lengths) * rate)
    blocks = read_channel(stream, channel, max(lengths))
    head = next(blocks)
    start = count_padding(head, rate)
    buffer = np.empty(0, np.float32)
    previous = buffer

    def create_window(first_index: int, samples: Samples) -> Window:
        return Window(first_index / rate, samples, rate, stream.quantisation_step)

    for block in chain([head[start:]], blocks):
        buffer = np.concatenate([buffer, block])
        while len(buffer) > size + rate:  # one second is held back, because it may be padding
            previous, buffer = np.split(buffer, [size])
            yield create_window(start, previous)
            start += size

    buffer = buffer[: len(buffer) - count_padding(buffer[::-1], rate)]
    if not len(previous):
        seconds = len(buffer) / rate
        filled = [length for length in lengths if length * (1 - DURATION_TOLERANCE) <= seconds]
        if not filled:
            raise InputError(f"too short: {seconds:.2f} s; it needs {min(lengths):g} s")
        if overlap:
            size = round(max(filled) * rate)
    while len(buffer) > size * (1 + DURATION_TOLERANCE):
        previous, buffer = np.split(buffer, [size])
        yield create_window(start, previous)
        start += size
    repeated = previous[len(buffer) :] if overlap else previous[:0]
    yield create_window(start - len(repeated), np.concatenate([repeated, buffer]))
