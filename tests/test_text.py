"""Words and subtitles."""

import html
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines import subtitles
from engines.transcript import Segment, Token, Word
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.tokenizer import Tokenizer
from engines.words import timed_words


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint("openai/whisper-base"))


def words(tokenizer, text):
    tokens = [Token(id, tokenizer.utf8(id), 0) for id in tokenizer.encode(text)]
    return [word.text for word in timed_words(tokens, range(len(tokens)), range(1, len(tokens) + 1))]


@given(text=st.text(min_size=1))
def test_words_hold_whole_characters_and_add_up_to_the_text(tokenizer, text):
    assert "".join(words(tokenizer, text)) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' He said, "it\'s ill-timed" - twice.', [" He", " said,", " \"it's", ' ill-timed"', " - twice."]),
        ("停滞，GPU鱻。", ["停", "滞，", "GPU", "鱻。"]),
        (" नमस्ते दुनिया", [" नमस्ते", " दुनिया"]),
    ],
)
def test_words_in_several_scripts(tokenizer, text, expected):
    assert words(tokenizer, text) == expected


def test_prompt_and_keywords_share_one_budget(tokenizer):
    def context(prompt, keywords):
        ids = tokenizer.context(prompt, keywords, 223)
        assert len(ids) <= 223
        assert max(ids) < tokenizer.end
        return b"".join(map(tokenizer.utf8, ids)).decode(errors="ignore")

    both = context("开头" + "广州市房地产中介协会分析" * 500 + "结尾", ["第一", *["广州市房地产"] * 500])
    assert both.startswith(" 第一,")
    assert both.endswith("结尾")
    assert context("<|endoftext|>", ["Ray", " Serve "]) == " Ray, Serve. <|endoftext|>"


@st.composite
def transcripts(draw):
    texts = st.sampled_from(
        [" a", " word", " considerably,", " end.", "字", " <b>", " -->", " &amp;", " {\\an8}", " x\n\n1"]
    )
    segments, clock = [], draw(st.floats(0, 40_000))
    for phrase in draw(
        st.lists(st.lists(st.tuples(texts, st.floats(0, 1.5), st.floats(0, 2)), min_size=1, max_size=50), max_size=4)
    ):
        timed = []
        for text, pause, length in phrase:
            timed.append(Word(clock + pause, clock := clock + pause + length, (Token(0, text.encode(), 0),)))
        segments.append(Segment(timed[0].start, clock, tuple(word.tokens[0] for word in timed), tuple(timed)))
    return segments


def parse(blocks, mark):
    for block in blocks:
        span, *lines = block
        times = re.fullmatch(" --> ".join([rf"(\d\d):([0-5]\d):([0-5]\d){re.escape(mark)}(\d\d\d)"] * 2), span).groups()
        start, end = (int(h) * 3600 + int(m) * 60 + int(s) + int(ms) / 1000 for h, m, s, ms in (times[:4], times[4:]))
        yield start, end, lines


@given(transcripts())
def test_subtitles_are_readable_in_order_and_plain_text(segments):
    srt = [block.split("\n") for block in subtitles.srt(segments).split("\n\n")[:-1]]
    header, *vtt = [block.split("\n") for block in subtitles.vtt(segments).split("\n\n")[:-1]]
    assert header == ["WEBVTT"]
    assert [block[0] for block in srt] == [str(number + 1) for number in range(len(srt))]
    srt_cues, vtt_cues = list(parse([block[1:] for block in srt], ",")), list(parse(vtt, "."))
    assert [cue[:2] for cue in srt_cues] == [cue[:2] for cue in vtt_cues]

    for start, end, lines in srt_cues:
        assert 0 < end - start <= subtitles.LONGEST_CUE + 0.002
        assert len(lines) in (1, 2)
        assert all(
            0 < subtitles.width(line) <= subtitles.LINE_WIDTH and not re.search("[<>{}]", line) for line in lines
        )
    assert all(a[1] <= b[0] for a, b in pairwise(srt_cues))
    shown = "".join(line for _, _, lines in vtt_cues for line in lines)
    assert not re.search("[<>]", shown)
    assert "".join(html.unescape(shown).split()) == "".join("".join(segment.text for segment in segments).split())
