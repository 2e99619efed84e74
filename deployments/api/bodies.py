"""The JSON that the API sends, in OpenAI's shapes."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from engines import subtitles
from engines.abilities import Abilities, Option
from engines.languages import NAMES
from engines.options import Options, Task
from engines.timing import STAGES, StageTimes
from engines.transcript import Transcript


class Body(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)  # Or a fault here would put a transcript in the log.

    def dump(self) -> str:
        return self.model_dump_json(exclude_none=True)


class Usage(Body):
    type: Literal["duration"] = "duration"
    seconds: float


class Language(Body):
    code: str


class Logprob(Body):
    token: str
    bytes: list[int] = Field(description="UTF-8. A character can span tokens, so join these before decoding.")
    logprob: float


def _logprobs(transcript: Transcript, wanted: bool) -> list[Logprob] | None:
    if not wanted:
        return None
    return [
        Logprob(token=token.utf8.decode(errors="backslashreplace"), bytes=list(token.utf8), logprob=token.logprob)
        for token in transcript.tokens
    ]


class Text(Body):
    text: str
    languages: list[Language] = Field(description="The languages heard, the most spoken first.")
    logprobs: list[Logprob] | None = None

    @classmethod
    def of(cls, transcript: Transcript, logprobs: bool, **rest: object) -> Self:
        languages = [Language(code=code) for code in transcript.languages]
        return cls(text=transcript.text, languages=languages, logprobs=_logprobs(transcript, logprobs), **rest)


class Transcription(Text):
    usage: Usage


class TextDone(Text):
    type: Literal["transcript.text.done"] = "transcript.text.done"


class TextDelta(Body):
    type: Literal["transcript.text.delta"] = "transcript.text.delta"
    delta: str
    logprobs: list[Logprob] | None = None

    @classmethod
    def of(cls, part: Transcript, logprobs: bool, is_first: bool, **rest: Any) -> Self:
        text = "".join(segment.text for segment in part.segments)
        return cls(delta=text.lstrip() if is_first else text, logprobs=_logprobs(part, logprobs), **rest)


class Word(Body):
    word: str
    start: float
    end: float
    probability: float


class Segment(Body):
    id: int
    seek: int = Field(description="Where the segment's window starts, in hundredths of a second.")
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def _words(transcript: Transcript, wanted: bool) -> list[Word] | None:
    if not wanted:
        return None
    return [
        Word(word=word.text.strip(), start=round(word.start, 3), end=round(word.end, 3), probability=word.probability)
        for word in transcript.words
    ]


def _segments(transcript: Transcript, first_id: int = 0) -> list[Segment]:
    return [
        Segment(
            id=id,
            seek=round(segment.window_start * 100),
            start=round(segment.start, 3),
            end=round(segment.end, 3),
            text=segment.text,
            tokens=[token.id for token in segment.tokens],
            temperature=segment.temperature,
            avg_logprob=segment.avg_logprob,
            compression_ratio=segment.compression_ratio,
            no_speech_prob=segment.no_speech_prob,
        )
        for id, segment in enumerate(transcript.segments, first_id)
    ]


class VerboseTranscription(Body):
    task: str
    language: str = Field(description="The text's language, as a name. `unknown` if there was no speech.")
    duration: float
    text: str
    segments: list[Segment]
    words: list[Word] | None = None
    srt: str | None = None
    vtt: str | None = None
    usage: Usage

    @classmethod
    def of(
        cls, transcript: Transcript, options: Options, with_words: bool, with_subtitles: bool = False, **rest: object
    ) -> Self:
        codes = ["en"] if options.task == "translate" else [*transcript.languages, *options.languages]
        return cls(
            task=options.task,
            language=NAMES[codes[0]] if codes else "unknown",
            duration=transcript.duration,
            text=transcript.text,
            segments=_segments(transcript),
            words=_words(transcript, with_words),
            srt=subtitles.srt(transcript.segments) if with_subtitles else None,
            vtt=subtitles.vtt(transcript.segments) if with_subtitles else None,
            usage=Usage(seconds=transcript.duration),
            **rest,
        )


class VerboseDelta(TextDelta):
    segments: list[Segment]
    words: list[Word] | None = None
    until: float = Field(description="Seconds of the recording that have been dealt with.")

    @classmethod
    def after(cls, earlier: Transcript, part: Transcript, with_words: bool) -> Self:
        segments, words = _segments(part, len(earlier.segments)), _words(part, with_words)
        return cls.of(part, False, not earlier.segments, segments=segments, words=words, until=part.duration)


class StageTime(Body):
    stage: str
    ms: float = Field(description="Summed over the recording's windows.")
    batch: int | None = Field(description="The largest batch that a window was in.")


def timing(times: StageTimes) -> list[StageTime]:
    return [
        StageTime(stage=stage, ms=round(times.seconds[stage] * 1000, 1), batch=times.batch[stage] or None)
        for stage in dict.fromkeys([*STAGES, *times.seconds])
    ]


class VerboseDone(VerboseTranscription):
    type: Literal["transcript.text.done"] = "transcript.text.done"
    timing: list[StageTime]


class Model(Body):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "rayscribe"
    root: str = Field(description="The checkpoint's hub name or folder.")
    family: str
    languages: list[str] = Field(description="Codes of the languages that it was trained on.")
    tasks: list[Task]
    options: list[Option] = Field(description="Which it takes of the fields that not every model does.")

    @classmethod
    def of(cls, name: str, abilities: Abilities) -> Self:
        return cls(
            id=name,
            root=abilities.model,
            family=abilities.family,
            languages=list(abilities.languages),
            tasks=["transcribe", "translate"] if abilities.translates else ["transcribe"],
            options=list(abilities.options),
        )


class Models(Body):
    object: Literal["list"] = "list"
    data: list[Model]


class Problem(Body):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None = Field(description="The field at fault.")
    code: str | None


class Error(Body):
    error: Problem
