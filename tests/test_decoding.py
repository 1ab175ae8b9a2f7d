import struct
import subprocess

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RATE, generate_hum, requires_ffmpeg, transcode, write_audio

from pipeline.decoding import open_file
from pipeline.errors import InputError

CAUSES = ("unreadable", "truncated", "empty", "sample rate", "too long")
WAV_HEADER_SIZE = 44


def decode_file(path, channel=0):
    with open_file(path) as stream:
        return np.concatenate([np.empty(0), *stream.select_channel(channel)])


def encode_chunk(name, payload):
    return name + struct.pack("<I", len(payload)) + payload + bytes(len(payload) % 2)


def set_data_size(wav, size):
    riff_field = struct.pack("<I", min(size + 36, 2**32 - 1))
    return wav[:4] + riff_field + wav[8:40] + struct.pack("<I", size) + wav[WAV_HEADER_SIZE:]


@pytest.fixture
def wav_path(tmp_path):
    return write_audio(tmp_path / "a.wav", generate_hum(seconds=6))


@pytest.mark.parametrize("extension", ["wav", "aiff", "au", "flac", "w64", "rf64"])
def test_open_file_reads_a_whole_file_and_refuses_a_truncated_one(tmp_path, extension):
    path = write_audio(tmp_path / f"a.{extension}", generate_hum(seconds=20))
    np.testing.assert_allclose(decode_file(path), soundfile.read(path)[0], atol=1e-6)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="truncated"):
        decode_file(path)


@pytest.mark.parametrize("extra_size", [16, 44, 2**32 - 1 - 12 * RATE])
def test_open_file_accepts_a_slightly_wrong_or_streamed_size(wav_path, extra_size):
    wav_path.write_bytes(set_data_size(wav_path.read_bytes(), 12 * RATE + extra_size))
    assert len(decode_file(wav_path)) == 6 * RATE


@pytest.mark.parametrize("declared_size", [0, 4 * RATE])
def test_open_file_names_a_repair_that_works_for_a_stale_size(wav_path, declared_size):
    wav_path.write_bytes(set_data_size(wav_path.read_bytes(), declared_size))
    with pytest.raises(InputError, match="-ignore_length 1"):
        decode_file(wav_path)


def test_open_file_ignores_metadata_before_and_after_the_samples(wav_path):
    wav = wav_path.read_bytes()
    comment = encode_chunk(b"LIST", b"INFO" + encode_chunk(b"ICMT", b"x" * 1999 + b"\0"))
    trailer = encode_chunk(b"iXML", b"x" * 50_001) + encode_chunk(b"id3 ", bytes(90_000))
    content = encode_chunk(b"RIFF", wav[8:36] + comment + wav[36:] + trailer)
    wav_path.write_bytes(content)
    assert len(decode_file(wav_path)) == 6 * RATE
    wav_path.write_bytes(content[: 4 * RATE])
    with pytest.raises(InputError, match="truncated"):
        decode_file(wav_path)


@pytest.fixture(scope="module")
def encoded_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoded")
    source = write_audio(directory / "source.wav", generate_hum(seconds=6))
    extensions = ["wav", "aiff", "flac", "caf", "ogg", "opus", "mp3", "m4a", "webm", "mkv", "avi"]
    return [transcode(source, directory / f"a.{extension}") for extension in extensions]


@requires_ffmpeg
@settings(max_examples=100)
@given(st.integers(0, 10), st.floats(0, 1), st.sampled_from(["truncate", "repeat", "pad"]))
def test_open_file_decodes_all_the_sound_or_names_a_cause(encoded_files, index, fraction, change):
    content = encoded_files[index].read_bytes()
    part = content[: int(fraction * len(content))]
    changed = {"truncate": part, "repeat": content + part, "pad": content + bytes(len(part))}
    path = encoded_files[index].with_stem("changed")
    path.write_bytes(changed[change])
    present_seconds = {"truncate": 6 * fraction, "repeat": 6 + 6 * fraction, "pad": 6}[change]
    try:
        with open_file(path) as stream:
            seconds = sum(map(len, stream.blocks)) / stream.rate
    except InputError as error:
        assert str(error).startswith(CAUSES)
    else:  # a container holds its sound in pages, and a partial page holds none
        assert seconds > present_seconds - (1.9 if change == "truncate" else 1)


@given(
    st.sampled_from(["wav", "flac", "aiff", "ogg"]),
    st.dictionaries(st.integers(0, 70), st.integers(0, 255), max_size=4),
    st.integers(0, 40_000),
)
def test_open_file_survives_a_damaged_header(tmp_path_factory, extension, changes, size):
    path = tmp_path_factory.getbasetemp() / f"damaged.{extension}"
    content = bytearray(write_audio(path, generate_hum(seconds=1)).read_bytes())
    for index, value in changes.items():
        content[index] = value
    path.write_bytes(content[:size])
    try:
        assert len(decode_file(path)) <= 4 * RATE
    except InputError as error:
        assert str(error).startswith(CAUSES)


@pytest.mark.parametrize(
    ("rate", "channel", "cause"),
    [(1500, 0, "too low"), (500_000, 0, "too high"), (RATE, 1, "no channel"), (1, 0, "too long")],
)
def test_open_file_refuses_what_exceeds_its_limits(tmp_path, rate, channel, cause):
    with pytest.raises(InputError, match=cause):
        decode_file(write_audio(tmp_path / "a.wav", generate_hum(seconds=12), rate), channel)


@requires_ffmpeg
@pytest.mark.parametrize("extension", ["m4a", "mkv", "ts", "avi", "3gpp"])
def test_open_file_decodes_containers_with_ffmpeg(wav_path, monkeypatch, extension):
    options = ["-c:a", "aac", "-f", "3gp"] if extension == "3gpp" else ["-c:a", "aac"]
    path = transcode(wav_path, wav_path.with_name(f"-a: b.{extension}"), *options)
    samples = decode_file(path)
    assert len(samples) == pytest.approx(6 * RATE, rel=0.03)
    assert samples.std() == pytest.approx(generate_hum().std(), rel=0.05)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="needs ffmpeg"):
        decode_file(path)


@requires_ffmpeg
def test_open_file_reads_all_of_an_mp3_that_states_no_length(tmp_path):
    samples = np.concatenate([generate_hum(seconds=1), generate_hum(seconds=9) / 300])
    source = write_audio(tmp_path / "a.wav", samples)
    path = transcode(source, tmp_path / "a.mp3", "-q:a", "4", "-write_xing", "0")
    assert len(decode_file(path)) >= 10 * RATE


@requires_ffmpeg
def test_open_file_takes_the_first_audio_stream(wav_path):
    louder_stereo = write_audio(wav_path.with_name("b.wav"), np.ones((6 * RATE, 2)) / 2)
    options = ["-i", louder_stereo, "-map", "0", "-map", "1", "-c:a", "flac"]
    path = transcode(wav_path, wav_path.with_suffix(".mkv"), *options)
    np.testing.assert_allclose(decode_file(path), decode_file(wav_path), atol=1e-6)


@requires_ffmpeg
def test_open_file_names_a_wrong_extension_or_a_missing_stream(wav_path):
    for extension in ("wav", "mp3"):
        path = transcode(
            wav_path, wav_path.with_name(f"b.{extension}"), "-c:a", "aac", "-f", "ipod"
        )
        with pytest.raises(InputError, match=f"not what the extension .{extension} says"):
            decode_file(path)
    video_path = wav_path.with_suffix(".mp4")
    video_source = ["-f", "lavfi", "-i", "color=s=32x32:d=1:r=2", "-c:v", "mpeg4"]
    subprocess.run(["ffmpeg", "-v", "error", *video_source, video_path], check=True)
    with pytest.raises(InputError, match="no audio stream"):
        decode_file(video_path)
