"""Read sound from a pipe: WAV, or raw PCM, whose format can only be checked by its sound."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from queue import Empty, Queue
from threading import Thread

import numpy as np
import soundfile
import torch

from features import FeatureConfig, log_mel
from pipeline.decoding import DEFAULT_STEP, QUANTISATION_STEPS, AudioStream, Samples
from pipeline.errors import InputError
from pipeline.machines import Machine
from pipeline.observations import resample_window
from pipeline.windows import Window

SAMPLE_SIZES = {"PCM_U8": 1, "ALAW": 1, "ULAW": 1, "PCM_16": 2, "PCM_24": 3}
SAMPLE_SIZES |= {"PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
MAX_HEADER_SIZE = 2**24
# The raw formats that get piped by mistake, by ffmpeg's names.
RAW_FORMATS = {"s16le": "PCM_16", "s24le": "PCM_24", "s32le": "PCM_32", "f32le": "FLOAT"}
RAW_FORMATS |= {"u8": "PCM_U8"}
RAW_RATES = (8000, 16000, 22050, 32000, 44100, 48000)
MIN_MISMATCH_DB = 1.5


def read_exactly(pipe: io.RawIOBase, size: int) -> bytes:
    """Return size bytes, or fewer if the pipe ends."""
    data = b""
    while len(data) < size and (chunk := pipe.read(size - len(data))):
        data += chunk
    return data


def decode_pcm(data: bytes, subtype: str, channel_count: int) -> Samples:
    """Return little-endian PCM as (frames, channels). An incomplete last frame is ignored."""
    options = {"format": "RAW", "subtype": subtype, "endian": "LITTLE", "samplerate": 1}
    samples: Samples = soundfile.read(
        io.BytesIO(data), dtype="float32", always_2d=True, channels=channel_count, **options
    )[0]
    return samples


def read_pcm_blocks(
    pipe: io.RawIOBase, data: bytes, subtype: str, channel_count: int
) -> Iterator[Samples]:
    """Yield (frames, channels) from data and then from pipe, as it arrives."""
    frame_size = SAMPLE_SIZES[subtype] * channel_count
    while chunk := pipe.read(2**16):
        data += chunk
        size = len(data) // frame_size * frame_size  # a read may end inside a frame
        if size:
            yield decode_pcm(data[:size], subtype, channel_count)
            data = data[size:]


def open_wav_pipe(pipe: io.RawIOBase) -> AudioStream:
    """Read a WAV stream whose first 12 bytes are consumed. Its declared sizes are ignored."""
    format_chunk = b""
    while len(header := read_exactly(pipe, 8)) == 8 and header[:4] != b"data":
        size = struct.unpack("<4xI", header)[0]
        content = read_exactly(pipe, min(size + size % 2, MAX_HEADER_SIZE))
        if header[:4] == b"fmt ":
            format_chunk = header + content
    body = b"WAVE" + format_chunk + b"data" + bytes(4)
    try:
        info = soundfile.info(io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body))
    except soundfile.LibsndfileError:
        raise InputError("unreadable: its WAV header is damaged") from None
    if info.subtype not in SAMPLE_SIZES:
        raise InputError(f"unreadable: {info.subtype_info} cannot be streamed; send PCM")
    blocks = read_pcm_blocks(pipe, b"", info.subtype, info.channels)
    return AudioStream(info.samplerate, blocks, QUANTISATION_STEPS.get(info.subtype, DEFAULT_STEP))


def open_pipe(pipe: io.RawIOBase, rate: int) -> tuple[AudioStream, bool]:
    """Return the stream, and whether it is raw: mono s16le at rate, with no WAV header."""
    data = read_exactly(pipe, 12)
    if data[:4] in (b"RIFF", b"RF64") and data[8:] == b"WAVE":
        return open_wav_pipe(pipe), False
    if data[:4] in (b"OggS", b"fLaC", b".snd", b"FORM", b"ID3\x03", b"ID3\x04"):
        raise InputError("wrong format: it is neither WAV nor raw PCM; use ffmpeg's -f wav")
    return AudioStream(rate, read_pcm_blocks(pipe, data, "PCM_16", 1)), True


def measure_mismatch(
    window: Window, machines: Sequence[Machine], config: FeatureConfig, band_count: int
) -> float:
    """Return the mean dB by which the lowest band_count bands differ from the nearest machine's."""
    if window.seconds < 0.25 or not np.abs(window.samples).max() < 100:
        return np.inf
    window = window._replace(samples=window.samples[: 3 * window.rate])
    spectrogram = log_mel(torch.from_numpy(resample_window(window)), config)[:band_count]
    offsets = (machine.profile.compute_spectral_offset(spectrogram) for machine in machines)
    return min(float(offset_db.abs().mean()) for offset_db in offsets)


def diagnose_raw_format(
    window: Window, machines: Sequence[Machine], config: FeatureConfig
) -> str | None:
    """Return a status if a raw window sounds far more like one of machines in another format."""
    measure = partial(measure_mismatch, machines=machines, config=config, band_count=config.bands)
    # A source in the right format, with less bandwidth, still matches in the lower bands.
    if measure(window, band_count=config.bands * 2 // 3) < MIN_MISMATCH_DB:
        return None
    # Skip to a multiple of every frame size, counted from the start of the stream.
    skipped_count = -round(window.start * window.rate) % 12
    data = (window.samples[skipped_count:] * 2**15).round().astype("<i2").tobytes()
    rates = dict.fromkeys((window.rate, *RAW_RATES))
    alternatives = {}
    for (name, subtype), channel_count, rate in product(RAW_FORMATS.items(), (1, 2), rates):
        samples = np.ascontiguousarray(decode_pcm(data, subtype, channel_count)[:, 0])
        description = f"{'mono' if channel_count == 1 else 'stereo'} {name} at {rate} Hz"
        alternatives[description] = measure(Window(0, samples, rate))
    # Several formats can give the same sound, such as s32le and stereo s16le.
    best_db = min(alternatives.values())
    if best_db > measure(window) / 2:
        return None
    likely = [text for text, value in alternatives.items() if value < best_db + 0.01]
    return (
        f"wrong format: it sounds like {' or '.join(likely[:3])}, not mono s16le at {window.rate}"
        " Hz; convert it, set --rate, or send WAV"
    )


def iterate_with_timeout[Item](items: Iterable[Item], timeout: float) -> Iterator[Item | None]:
    """Yield items, and None whenever none has arrived for timeout seconds."""
    queue: Queue[Item | Exception] = Queue(maxsize=2)

    def fill_queue() -> None:
        try:
            for item in items:
                queue.put(item)
            queue.put(StopIteration())
        except Exception as error:  # raised again below, in the consumer's thread
            queue.put(error)

    Thread(target=fill_queue, daemon=True).start()
    while True:
        try:
            item = queue.get(timeout=timeout)
        except Empty:
            yield None
            continue
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
