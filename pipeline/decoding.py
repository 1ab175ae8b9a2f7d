"""Decode one channel of a file or an array into blocks of samples, and check that it is whole."""

import mmap
import shutil
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from pipeline.errors import InputError

type Samples = NDArray[np.float32]

SOUNDFILE_EXTENSIONS = """.wav .wave .wavex .bwf .rf64 .w64 .flac .ogg .oga .opus .aiff .aif .aifc
    .au .snd .caf .sph .nist .avr .htk .svx .mat4 .mat5 .mpc2k .paf .pvf .sd2 .sds .ircam .voc .wve
    .xi"""
FFMPEG_EXTENSIONS = """.mp3 .mp2 .m4a .m4b .aac .ac3 .mp4 .m4v .mov .3gp .3gpp .3g2 .amr .wma .wmv
    .asf .webm .weba .mkv .mka .ts .mts .m2ts .avi .flv .mpg .mpeg .wv"""
DECODERS = dict.fromkeys(SOUNDFILE_EXTENSIONS.split(), "soundfile")
DECODERS |= dict.fromkeys(FFMPEG_EXTENSIONS.split(), "ffmpeg")

MAX_SAMPLE_RATE = 384_000
MAX_HOURS = 48
BLOCK_SAMPLES = 2**18
# The quantisation step of each sample format, if it is not that of 16 bits.
QUANTISATION_STEPS = dict.fromkeys(("PCM_24", "PCM_32", "FLOAT", "DOUBLE"), 2.0**-23)
QUANTISATION_STEPS |= dict.fromkeys(("PCM_U8", "PCM_S8"), 2.0**-8)
DEFAULT_STEP = 2.0**-15

# Where each container declares its size in bytes: a struct format, by the file's first bytes.
SIZE_FIELDS = {
    b"RIFF": "<4xI",
    b"RIFX": ">4xI",
    b"FORM": ">4xI",
    b"RF64": "<20xQ",
    b"riff": "<16xQ",
    b".snd": ">8xI",
}


class AudioStream(NamedTuple):
    """A recording that is decoded on demand."""

    rate: int
    blocks: Iterator[Samples]  # each (frames, channels)
    quantisation_step: float = DEFAULT_STEP

    def select_channel(self, channel: int) -> Iterator[Samples]:
        """Yield the blocks of one channel, each (frames,)."""
        for block in self.blocks:
            if channel >= block.shape[1]:
                raise InputError(f"no channel {channel}: it has {block.shape[1]}, counted from 0")
            yield np.ascontiguousarray(block[:, channel])


class SequentialReader(soundfile.SoundFile):  # type: ignore[misc]
    """A SoundFile that does not seek after each block, which some codecs do not support."""

    def seekable(self) -> bool:
        return False


def check_sample_rate(rate: int, top_hz: float = 1000) -> None:
    """Raise InputError if rate is too high, or too low to hold frequencies up to top_hz."""
    if rate < 2 * top_hz:
        raise InputError(f"sample rate too low: {rate} Hz, and the model needs {2 * top_hz:.0f}")
    if rate > MAX_SAMPLE_RATE:
        raise InputError(f"sample rate too high: {rate} Hz, and the limit is {MAX_SAMPLE_RATE}")


def check_duration(seconds: float) -> None:
    """Raise InputError if a recording is longer than MAX_HOURS."""
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"too long: the limit is {MAX_HOURS} hours")


def get_unit(dtype: np.dtype) -> float:
    """Return the value of 1 in a signed integer or floating-point type, at a full scale of 1."""
    return 2.0 ** (1 - 8 * dtype.itemsize) if dtype.kind == "i" else 1.0


def convert_to_float(block: NDArray[np.generic]) -> Samples:
    """Return signed integer or floating-point samples as float32, at a full scale of 1."""
    samples = block.astype(np.float32)
    samples *= get_unit(block.dtype)
    return samples


def get_declared_size(file: BinaryIO) -> int:
    """Return the size in bytes that the file's header declares, or 0 if it declares none."""
    file.seek(0)
    header = file.read(32).ljust(32)
    if header[:4] not in SIZE_FIELDS:
        return 0
    size: int = struct.unpack_from(SIZE_FIELDS[header[:4]], header)[0]
    # A recorder that writes to a pipe cannot know the size, and declares about 2 or 4 GB.
    is_placeholder = 0x7F000000 <= size <= 0x80000100 or 0xFFFFFF00 <= size <= 0xFFFFFFFF
    return 0 if is_placeholder else size


def skip_metadata(file: BinaryIO, offset: int, file_size: int) -> int:
    """Return the offset after any tags and metadata chunks that start at offset."""
    file.seek(0)
    size_format = ">4xI" if file.read(4) in (b"FORM", b"RIFX") else "<4xI"
    while offset + 9 <= file_size:
        file.seek(offset)
        header = file.read(9)
        if header[0] == 0:  # a chunk of odd size is padded
            header = header[1:]
            offset += 1
        if header.startswith((b"ID3\x02", b"ID3\x03", b"ID3\x04", b"APETAGEX")):
            return file_size
        name = header[:4]
        end = offset + 8 + struct.unpack_from(size_format, header)[0]
        is_audio = name in SIZE_FIELDS or name in (b"data", b"SSND", b"OggS", b"fLaC")
        if is_audio or not name.replace(b" ", b"_").decode("latin-1").isidentifier():
            break
        if end > file_size:
            break
        offset = end
    return offset


def check_fully_decoded(file: BinaryIO, seconds: float) -> None:
    """Raise InputError unless the decoder, having produced seconds of sound, used all of file.

    libsndfile reports no error if a file is shorter than its header declares, or if sound follows
    the declared end. A quarter of a second is tolerated either way.
    """
    decoded_size = file.tell()
    file_size = file.seek(0, 2)
    tolerance = 0.25 * decoded_size / seconds if seconds else 0
    declared_size = get_declared_size(file)
    if declared_size > file_size + tolerance:
        raise InputError(f"truncated: it holds {file_size} of its {declared_size} declared bytes")
    unread_size = file_size - skip_metadata(file, decoded_size, file_size)
    if not seconds or unread_size > tolerance:
        cause = "unreadable: its header or first stream ends after" if seconds else "empty:"
        raise InputError(
            f"{cause} {seconds:.1f} s, with {unread_size} bytes left over; repair it with"
            " `ffmpeg -i FILE NEW.wav`, adding `-ignore_length 1` before -i for a WAV file"
        )


@contextmanager
def open_with_soundfile(path: Path) -> Iterator[AudioStream]:
    """Decode path with libsndfile."""

    def read_blocks() -> Iterator[Samples]:
        frame_count = 0
        while frame_count < reader.frames:
            size = min(BLOCK_SAMPLES // reader.channels, reader.frames - frame_count)
            block = reader.read(size, dtype, always_2d=True)
            if not len(block):
                break
            frame_count += len(block)
            yield convert_to_float(block)
        seconds = frame_count / reader.samplerate
        if frame_count < declared_frames:
            raise InputError(f"truncated: it ends after {seconds:.1f} s")
        check_fully_decoded(file, seconds)

    try:
        with path.open("rb") as file, SequentialReader(file) as reader:
            declared_frames = reader.frames if reader.frames < 2**50 else 0  # huge means unknown
            check_duration(declared_frames / reader.samplerate)
            dtype = "int16" if reader.subtype == "PCM_16" else "float32"  # 3 times as fast
            step = QUANTISATION_STEPS.get(reader.subtype, DEFAULT_STEP)
            yield AudioStream(reader.samplerate, read_blocks(), step)
    except soundfile.LibsndfileError as error:
        if error.code == 1:  # SF_ERR_UNRECOGNISED_FORMAT
            raise InputError(describe_wrong_extension(path)) from None
        raise InputError(
            f"unreadable or truncated: {error.error_string.rstrip('.')}; if its codec is unusual,"
            " convert it with `ffmpeg -i FILE NEW.wav`"
        ) from None


def describe_wrong_extension(path: Path) -> str:
    """Return the status of a file whose decoder does not recognise it."""
    return (
        f"unreadable: its content is not what the extension {path.suffix or '(none)'} says;"
        " give it its true extension, such as .m4a or .webm"
    )


def check_single_container(path: Path) -> None:
    """Raise InputError if another MP4, Matroska or AVI file is appended, which ffmpeg ignores."""
    with path.open("rb") as file:
        signature = file.read(16)
        if signature[4:8] == b"ftyp" or signature.startswith((b"\x1aE\xdf\xa3", b"RIFF")):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(signature, len(signature)) >= 0:
                    raise InputError("unreadable: it is several files joined; give each one")


def describe_ffmpeg_failure(path: Path, input_options: list[str]) -> str:
    """Return the status of a file from which ffmpeg decoded nothing."""
    query = ["-select_streams", "a", "-show_entries", "stream=index", "-of", "csv"]
    probe = subprocess.run(["ffprobe", *input_options, *query], capture_output=True)
    if probe.returncode:
        return describe_wrong_extension(path) + ", unless it is truncated"
    if not probe.stdout.strip():
        return "empty: it has no audio stream; record with sound enabled"
    return "unreadable: ffmpeg cannot decode its audio stream"


@contextmanager
def open_with_ffmpeg(path: Path) -> Iterator[AudioStream]:
    """Decode the first audio stream of path with ffmpeg, through a pipe in AU format."""
    if not (shutil.which("ffmpeg") and shutil.which("ffprobe")):
        raise InputError(f"{path.suffix} needs ffmpeg: install it (apt, brew or winget have it)")
    check_single_container(path)
    input_options = ["-v", "quiet", "-protocol_whitelist", "file"]
    if path.suffix.lower() == ".mp3":  # it has no container, so nothing else verifies its type
        input_options += ["-format_whitelist", "mp3"]
    input_options += ["-i", f"file:{path}"]
    output_options = ["-map", "0:a:0", "-c:a", "pcm_f32be", "-f", "au", "-"]
    command = ["ffmpeg", "-nostdin", "-xerror", *input_options, *output_options]

    def read_blocks(pipe: IO[bytes]) -> Iterator[Samples]:
        frame_size = 4 * channel_count
        frame_count = 0
        while data := pipe.read(BLOCK_SAMPLES // channel_count * frame_size):
            block = np.frombuffer(data, ">f4", len(data) // frame_size * channel_count)
            frame_count += len(block) // channel_count
            check_duration(frame_count / rate)
            yield block.astype(np.float32).reshape(-1, channel_count)
        if process.wait():
            raise InputError(f"unreadable or truncated: damaged after {frame_count / rate:.1f} s")

    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        pipe = process.stdout
        assert pipe
        header = pipe.read(24)
        if len(header) < 24:
            raise InputError(describe_ffmpeg_failure(path, input_options))
        data_offset, rate, channel_count = struct.unpack(">4xI8xII", header)
        pipe.read(data_offset - len(header))
        yield AudioStream(rate, read_blocks(pipe))


@contextmanager
def open_file(path: Path) -> Iterator[AudioStream]:
    """Open path with the decoder for its extension. Any problem with it raises InputError."""
    try:
        if path.exists() and not path.is_file():
            raise InputError("unreadable: not a regular file")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"unreadable: {error.strerror}") from None
    uses_ffmpeg = DECODERS.get(path.suffix.lower()) == "ffmpeg"
    with open_with_ffmpeg(path) if uses_ffmpeg else open_with_soundfile(path) as stream:
        check_sample_rate(stream.rate)
        yield stream


def open_array(samples: object, rate: int) -> AudioStream:
    """Wrap (frames,) or (frames, channels): floats in [-1, 1], or full-scale signed integers."""
    check_sample_rate(rate)
    array = np.asarray(samples)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.dtype.kind not in "fi" or not 0 < array.shape[1] <= 64:
        raise InputError(
            f"unreadable: {array.dtype} samples of shape {array.shape}; expected (samples,) or"
            " (samples, channels), as floats or signed integers"
        )
    starts = range(0, len(array), BLOCK_SAMPLES)
    blocks = (convert_to_float(array[start : start + BLOCK_SAMPLES]) for start in starts)
    step = QUANTISATION_STEPS["FLOAT"]
    if array.dtype.kind == "i":
        step = max(step, get_unit(array.dtype))
    return AudioStream(rate, blocks, step)


class ArraySource(NamedTuple):
    """Samples in memory, as open_array takes them."""

    samples: object
    rate: int


type Source = Path | ArraySource


@contextmanager
def open_source(source: Source) -> Iterator[AudioStream]:
    """Open a file or an array."""
    if isinstance(source, Path):
        with open_file(source) as stream:
            yield stream
    else:
        yield open_array(*source)
