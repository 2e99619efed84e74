"""A live session's settings, in the shape of OpenAI's `session.update`. Each is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deployments.api.forms import Fields
from engines.errors import InputError
from engines.lineup import DEFAULT_MODEL
from engines.live.samples import Codec, SampleDecoder
from engines.options import Chunking, Options

_CODECS: dict[str, Codec] = {"audio/pcm": "pcm_s16le", "audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}

Text = Annotated[str, Field(max_length=4096)]
"""It travels with every draft, and the model reads far less."""


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Format(Part):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 16000, 22050, 24000, 32000, 44100, 48000] | None = None

    def decoder(self) -> SampleDecoder:
        return SampleDecoder(_CODECS[self.type], self.rate or (24_000 if self.type == "audio/pcm" else 8000))


class Transcription(Part):
    model: str = DEFAULT_MODEL
    language: str | None = None
    languages: list[str] | None = None
    prompt: Text | None = None
    keywords: list[Text] | None = Field(default=None, max_length=100)

    def options(self) -> Options:
        return Fields.checked(self.model_dump(exclude_none=True)).options("transcribe")


class TurnDetection(Part):
    type: Literal["server_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=5000)
    silence_duration_ms: int = Field(default=500, ge=100, le=30_000)
    # Clients send these by habit. A transcription session has no responses.
    create_response: bool | None = None
    interrupt_response: bool | None = None
    idle_timeout_ms: None = None

    def chunking(self) -> Chunking:
        return Chunking(self.threshold, self.prefix_padding_ms / 1000, self.silence_duration_ms / 1000)


class Input(Part):
    format: Format = Format(rate=24_000)
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()
    noise_reduction: None = None


class Audio(Part):
    input: Input = Input()


class Session(Part):
    id: str
    object: Literal["realtime.transcription_session"] = "realtime.transcription_session"
    type: Literal["transcription"] = "transcription"
    audio: Audio = Audio()
    include: list[Literal["item.input_audio_transcription.logprobs"]] | None = None

    def updated(self, changes: Any) -> Self:
        try:
            return self.model_validate(_merged(self.model_dump(), changes))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            param = ".".join(["session", *map(str, error["loc"])])[:200]
            if error["type"] in ("extra_forbidden", "none_required"):
                raise InputError(f"{param} is not supported.", param) from None
            raise InputError(f"{param}: {error['msg']}, not {error['input']!r:.80}.", param) from None


def _merged(current: Any, changes: Any) -> Any:
    """What is left out stays as it is, unless its object changes type."""
    if not (isinstance(current, Mapping) and isinstance(changes, Mapping)):
        return changes
    if "id" not in current and changes.get("type", current.get("type")) != current.get("type"):
        return changes
    return {**current, **{key: _merged(current.get(key), value) for key, value in changes.items()}}
