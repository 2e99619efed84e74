"""Whisper's vocabulary on tiktoken."""

import re
from collections.abc import Sequence

import tiktoken

from engines.errors import ConfigError
from engines.languages import NAMES
from engines.whisper.checkpoint import Checkpoint

TIME_STEP = 0.02
"""Seconds from one timestamp token, or one encoder frame, to the next."""

_TIMESTAMPS = 1501
_MULTILINGUAL_VOCABULARY = 51865
_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _byte_spellings() -> dict[int, int]:
    """Vocabulary files spell unprintable bytes with the characters from U+0100 up."""
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {256 + index: byte for index, byte in enumerate(unprintable)}


class Tokenizer:
    """Ids run: text, end, start, languages, six control tokens, timestamps."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if bundle := checkpoint.read("tokenizer.json"):
            text = bundle["model"]["vocab"]
            added = {token["content"]: token["id"] for token in bundle["added_tokens"]}
        else:
            text, added = checkpoint.read("vocab.json"), checkpoint.read("added_tokens.json")
        if "<|startoftranscript|>" not in added or not text:
            raise ConfigError(f"model: {checkpoint.folder} has no tokenizer.json. Save the tokenizer there.")

        self.size = checkpoint.shape.vocab_size
        self.start: int = added["<|startoftranscript|>"]
        self.end = self.start - 1
        self.first_timestamp = self.size - _TIMESTAMPS
        controls = range(self.first_timestamp - 6, self.first_timestamp)
        self.translate, self.transcribe, _, self.previous, self.no_speech, self.no_timestamps = controls
        self.multilingual = self.size >= _MULTILINGUAL_VOCABULARY
        self.language_ids = range(self.start + 1, self.translate)
        self.languages: dict[str, int] = {"en": self.start + 1}
        if self.multilingual:
            self.languages = {code: added[f"<|{code}|>"] for code in NAMES if f"<|{code}|>" in added}

        spellings = _byte_spellings()
        ranks = {piece.translate(spellings).encode("latin-1"): id for piece, id in text.items() if id < self.end}
        self._encoding = tiktoken.Encoding("whisper", pat_str=_GPT2_PIECES, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        """Text only: something that looks like a control token is spelt out."""
        return self._encoding.encode_ordinary(text)

    def utf8(self, id: int) -> bytes:
        return self._encoding.decode_single_token_bytes(id)

    def language_of(self, id: int) -> str:
        return next(code for code, language_id in self.languages.items() if language_id == id)

    def context(self, prompt: str, keywords: Sequence[str], budget: int) -> list[int]:
        """The first keywords and the end of the prompt. Each may use what the other leaves of its half."""
        listed = ", ".join(filter(None, map(str.strip, keywords)))
        most_characters = 16 * budget
        head = self._spaced(f"{listed[:most_characters]}." if listed else "")
        tail = self._spaced(prompt.strip()[-most_characters:])
        head = head[: max(budget // 2, budget - len(tail))]
        return head + tail[max(0, len(head) + len(tail) - budget) :]

    def _spaced(self, text: str) -> list[int]:
        return self.encode(re.sub(r"\s+", " ", f" {text}")) if text else []
