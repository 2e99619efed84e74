"""What `transcribe` asks for, and how one answer gives every format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engines.errors import ConfigError
from engines.languages import NAMES
from engines.options import Task
from rayscribe.targets import Body

SUFFIXES = {"text": ".txt", "json": ".json", "verbose_json": ".verbose.json", "srt": ".srt", "vtt": ".vtt"}
_SUBTITLES = ("srt", "vtt")


@dataclass(frozen=True)
class Order:
    formats: Sequence[str]
    task: Task
    choices: Mapping[str, Any]
    """The API's fields that bear on every format."""
    words: bool

    def __post_init__(self) -> None:
        if self.words and "verbose_json" not in self.formats:
            raise ConfigError("--words needs --format verbose_json.")

    @property
    def fields(self) -> dict[str, Any]:
        return {
            **self.choices,
            "response_format": "json" if {*self.formats} <= {"text", "json"} else "verbose_json",
            "include": ["subtitles"] if {*self.formats} & {*_SUBTITLES} else [],
            "timestamp_granularities": ["word"] if self.words else [],
        }

    def recipe(self, checkpoint: str, format: str) -> str:
        """Differs if an output has to be made again for the same recording."""
        return json.dumps([checkpoint, self.task, self.choices, self.words and format == "verbose_json"])


def render(body: Body, format: str) -> str:
    if format in _SUBTITLES:
        return body[format]
    if format == "text":
        return f"{body['text']}\n"
    if format == "json" and "segments" in body:
        codes = [code for code, name in NAMES.items() if name == body["language"] and body["task"] == "transcribe"]
        body = {"text": body["text"], "languages": [{"code": code} for code in codes[:1]], "usage": body["usage"]}
    rest = {key: value for key, value in body.items() if key not in _SUBTITLES}
    return json.dumps(rest, ensure_ascii=False, separators=(",", ":")) + "\n"
