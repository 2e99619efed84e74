"""Cutting a recording into windows and joining them again, on made-up speech."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engines import seams
from engines.audio import RATE
from engines.audio.cutter import SHORTEST_PAUSE, Cutter
from engines.audio.speech import FRAME
from engines.audio.window import Window
from engines.options import Chunking
from engines.transcript import Segment, Token, Word, words_of

MOST = 30 * RATE
RUNS = st.lists(
    st.tuples(st.integers(0, 8) | st.integers(0, 1200), st.integers(4, 60) | st.integers(4, 2500)), max_size=8
)
CHUNKINGS = st.builds(Chunking, padding=st.floats(0, 5), silence=st.floats(0.1, 30))


def cut(speech, chunking, block=256, short_by=0):
    """Each sample's value is its own index, so that a window shows where it came from."""
    samples = np.arange(max(0, len(speech) * FRAME - short_by), dtype=np.float32)
    blocks = [
        (samples[at * FRAME : (at + block) * FRAME], speech[at : at + block]) for at in range(0, len(speech), block)
    ]
    cutter = Cutter(MOST, chunking)
    windows = [window for windows in cutter(blocks) for window in windows]
    assert cutter.seconds_read == len(samples) / RATE
    return windows


@given(RUNS, st.integers(0, 100), CHUNKINGS, st.integers(50, 3000), st.integers(0, FRAME - 1))
def test_windows_fit_keep_their_times_and_hold_all_speech(runs, tail, chunking, block, short_by):
    speech = np.concatenate([*(np.r_[np.zeros(pause), np.ones(talk)] for pause, talk in runs), np.zeros(tail)])
    windows = cut(speech, chunking, block, short_by)
    covered = np.zeros(len(speech), bool)
    for window in windows:
        assert 0 < len(window.samples) <= MOST
        assert window.samples[0] == window.offset
        first = window.offset // FRAME
        assert (window.speech == speech[first : first + len(window.speech)]).all()
        covered[first : first + len(window.speech)] = True
    assert covered[speech > 0].all()
    for window, following in pairwise(windows):
        assert (
            window.overlaps_next
            == following.overlaps_previous
            == (following.offset < window.offset + len(window.samples))
        )
        if window.overlaps_next:
            assert following.start + 1 < window.owned_until < window.end - 1
            late = window.speech[len(window.speech) // 2 + SHORTEST_PAUSE :]
            assert np.convolve(late, np.ones(SHORTEST_PAUSE), "valid").all(), "a pause was passed over"
        else:
            assert not speech[following.offset // FRAME - 1 : following.offset // FRAME + 1].all()


def test_thirty_seconds_are_one_window():
    (window,) = cut(np.ones(938), Chunking(), short_by=256)
    assert window.seconds == 30


def heard(words, start, end, random):
    """What a model makes of a span: times are a little off, and a word that an edge cuts is garbled."""
    result = []
    for index, (word_start, word_end, text) in enumerate(words):
        if word_end > start and word_start < end:
            drift = random.uniform(-0.07, 0.07)
            text = text if start <= word_start and word_end <= end else " garbled"
            times = (float(np.clip(time + drift - start, 0, end - start)) for time in (word_start, word_end))
            result.append(Word(*times, (Token(index, text.encode(), 0),)))
    groups = [result[at : at + 7] for at in range(0, len(result), 7)]
    return [
        Segment(group[0].start, group[-1].end, tuple(word.tokens[0] for word in group), tuple(group))
        for group in groups
    ]


def spoken(random, count, vocabulary):
    edges = np.cumsum(np.r_[0, random.uniform(0.2, 0.7, count)])
    return [(start, end, f" word{random.integers(vocabulary)}") for start, end in pairwise(edges)]


@given(st.integers(0, 2**32), st.integers(60, 300), st.sampled_from([1, 2, 1000]))
def test_unbroken_speech_is_joined_with_each_word_once(seed, count, vocabulary):
    random = np.random.default_rng(seed)
    words, joined = spoken(random, count, vocabulary), []
    for window in cut(np.ones(int(words[-1][1] * RATE / FRAME) + 1), Chunking()):
        segments = seams.until(seams.place(heard(words, window.start, window.end, random), window), window.owned_until)
        joined += seams.in_order(seams.after(segments, joined), joined)
    assert [token.id for segment in joined for token in segment.tokens] == list(range(count))
    assert "garbled" not in "".join(segment.text for segment in joined)
    assert all(a.start <= a.end and a.start <= b.start for a, b in pairwise(words_of(joined)))


@given(st.integers(0, 2**32), st.integers(0, 30), st.integers(8, 30))
def test_skipped_speech_is_found_and_filled_in(seed, first, skipped):
    random = np.random.default_rng(seed)
    words = spoken(random, 40, 1000)
    frames = int(words[-1][1] * RATE / FRAME) + 1
    window = Window(0, np.zeros(frames * FRAME, np.float32), np.ones(frames, np.int8))
    whole = heard(words, 0, window.end, random)
    kept = tuple(word for index, word in enumerate(words_of(whole)) if not first <= index < first + skipped)
    segments = [Segment(0, window.end, tuple(word.tokens[0] for word in kept), kept)]

    assert seams.gaps(whole, window, 1.2) == []
    (gap,) = seams.gaps(segments, window, 1.2)
    rest = seams.around(window, gap)
    filled = seams.filled(segments, gap, seams.place(heard(words, rest.start, rest.end, random), rest))
    assert [token.id for segment in filled for token in segment.tokens] == list(range(40))
