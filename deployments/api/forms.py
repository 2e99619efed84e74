"""The fields of a request. Each one is honoured, or refused by name."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator
from starlette.datastructures import FormData, UploadFile

from engines.errors import InputError
from engines.languages import language_code
from engines.options import MAX_BEAM_SIZE, Chunking, Options, Task

_DEFAULT = Chunking()


class ServerVad(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["server_vad"]
    threshold: float = Field(_DEFAULT.threshold, ge=0, le=1, description="The probability at which speech starts.")
    prefix_padding_ms: int = Field(
        round(_DEFAULT.padding * 1000), ge=0, le=5000, description="Audio kept on each side of speech."
    )
    silence_duration_ms: int = Field(
        round(_DEFAULT.silence * 1000), ge=100, le=30_000, description="A pause this long always ends a window."
    )


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    model: str = Field("whisper-1", description="A model from /v1/models. `whisper-1` is the server's default.")
    language: str = Field("", description="The spoken language: `en`, `en-US` or `English`. Detected if left out.")
    languages: list[str] = Field([], description="Languages to choose among, in place of `language`.")
    prompt: str = Field("", description="Text that sets style and spelling. If it is too long, its end is kept.")
    keywords: list[str] = Field([], description="Words to expect. They share 223 tokens with `prompt`.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = Field(
        "json", description="`verbose_json` adds times and scores. `srt` and `vtt` are subtitles."
    )
    temperature: float = Field(0, ge=0, le=1, description="0 takes the likeliest token. Retries go higher.")
    beam_size: int = Field(1, ge=1, le=MAX_BEAM_SIZE, description="Above 1, beam search. Needs temperature 0.")
    timestamp_granularities: list[Literal["segment", "word"]] = Field(
        [], description="With `verbose_json`. Segments always come; `word` adds words."
    )
    include: list[Literal["logprobs", "subtitles"]] = Field(
        [], description="`logprobs` adds each token's to `json`. `subtitles` adds `srt` and `vtt` to `verbose_json`."
    )
    chunking_strategy: Literal["auto"] | ServerVad = Field("auto", description="How speech detection cuts the audio.")
    stream: bool = Field(False, description="Send each window's text as an event. Not with `srt` or `vtt`.")

    @classmethod
    def parse(cls, form: FormData) -> Self:
        """Reads `name[]` and `name[key]` as OpenAI's clients write them. An empty field counts as left out."""
        fields: dict[str, Any] = {}
        for key, value in form.multi_items():
            name, _, inner = key.removesuffix("]").partition("[")
            if value == "":
                continue
            if name in cls.model_fields and get_origin(cls.model_fields[name].annotation) is list:
                fields.setdefault(name, []).append(value)
            elif inner and isinstance(fields.setdefault(name, {}), dict):
                fields[name][inner] = value
            elif fields.setdefault(name, value) != value:
                raise InputError(f"{name} was given more than once.", name)
        if fields.get("chunking_strategy") == "server_vad":
            fields["chunking_strategy"] = {"type": "server_vad"}
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            fields["chunking_strategy"] = json.loads(fields["chunking_strategy"])
        return cls.checked(fields)

    @classmethod
    def checked(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        chosen = self.response_format
        for name, used, formats in (
            ("timestamp_granularities", self.timestamp_granularities, ("verbose_json",)),
            ("include", "logprobs" in self.include, ("json",)),
            ("include", "subtitles" in self.include, ("verbose_json",)),
            ("stream", self.stream, ("json", "text", "verbose_json")),
        ):
            if used and chosen not in formats:
                raise InputError(f"{name} needs response_format {' or '.join(formats)}, not {chosen}.", name)
        if self.beam_size > 1 and self.temperature:
            raise InputError("beam_size above 1 needs temperature 0.", "beam_size")
        if self.language and self.languages:
            raise InputError("Give language or languages, not both.", "languages")
        return self

    @property
    def wants_words(self) -> bool:
        return "word" in self.timestamp_granularities

    def options(self, task: Task) -> Options:
        param = "language" if self.language else "languages"
        typed = [name for name in (self.language, *self.languages) if name.strip()]
        if "auto" in (name.strip().lower() for name in typed):
            typed = []
        chunking, vad = _DEFAULT, self.chunking_strategy
        if isinstance(vad, ServerVad):
            chunking = Chunking(vad.threshold, vad.prefix_padding_ms / 1000, vad.silence_duration_ms / 1000)
        return Options(
            task=task,
            languages=tuple(dict.fromkeys(language_code(name, param) for name in typed)),
            prompt=self.prompt,
            keywords=tuple(self.keywords),
            temperature=self.temperature,
            beam_size=self.beam_size,
            segment_times=self.response_format in ("srt", "vtt", "verbose_json"),
            chunking=chunking,
        )


class AudioForm(Fields):
    file: Annotated[UploadFile, WithJsonSchema({"type": "string", "format": "binary"})] = Field(
        description="Audio or video in any format that FFmpeg reads."
    )


def _explain(invalid: ValidationError) -> InputError:
    # Of a union's complaints, the one that reaches deepest is about the form that was meant.
    error = max(invalid.errors(), key=lambda error: sum(isinstance(part, str) for part in error["loc"]))
    param, *rest = map(str, error["loc"])
    name = f"{param}[{rest[1]}]" if len(rest) > 1 else param
    if param == "file":
        return InputError("Send the recording as an uploaded file in the multipart field 'file'.", param)
    if error["type"] == "extra_forbidden":
        return InputError(f"{name} is not supported.", param)
    if error["type"] == "missing":
        return InputError(f"{name} is required.", param)
    return InputError(f"{name}: {error['msg']}, not {error['input']!r:.80}.", param)
