import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, generate_hum

from pipeline.decoding import AudioStream, open_array
from pipeline.pipes import open_pipe
from pipeline.windows import DURATION_TOLERANCE, slide_windows, split_windows


@given(st.integers(100, 3000), st.integers(60, 700))
def test_split_windows_covers_a_recording_with_known_lengths(sample_count, block_size):
    x = np.random.default_rng(0).permutation(sample_count).astype(np.float32) + 1
    blocks = np.split(x[:, None], range(block_size, sample_count, block_size))
    windows = list(split_windows(AudioStream(100, iter(blocks)), 0, (1, 3, 5)))
    assert set(np.concatenate([window.samples for window in windows])) == set(x)
    for window in windows:
        errors = [abs(window.seconds / length - 1) for length in (1, 3, 5)]
        assert min(errors) <= DURATION_TOLERANCE + 1e-9
        assert window.samples[0] == x[round(window.start * 100)]


def test_split_windows_drops_a_recorders_padding():
    padded = np.pad(generate_hum(), (RATE // 4, RATE // 3))
    (window,) = split_windows(open_array(padded, RATE), 0, (1, 2))
    assert window.start == 0.25
    assert np.array_equal(window.samples, generate_hum())


@given(st.lists(st.integers(1, 900), min_size=1), st.integers(1, 40))
def test_slide_windows_is_independent_of_read_sizes(read_sizes, hop_tenths):
    class SlowPipe(io.BytesIO):
        def read(self, size):
            read_sizes.append(read_sizes.pop(0))
            return super().read(min(size, 7 * read_sizes[0]))

    pcm = np.random.default_rng(0).integers(-1000, 1000, 800).astype("<i2")
    stream, _ = open_pipe(SlowPipe(pcm.tobytes()), 100)
    windows = slide_windows(stream, 0, 2.5, hop_tenths / 10)
    expected = np.lib.stride_tricks.sliding_window_view(pcm / 2**15, 250)[:: 10 * hop_tenths]
    assert np.array_equal([window.samples for window in windows], expected)
