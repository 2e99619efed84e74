"""Recordings with their true transcripts, from a manifest, a LibriSpeech folder or a Hugging Face data set."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from engines.errors import InputError
from engines.languages import language_code
from rayscribe.targets import Recording

_TEXT_COLUMNS = ("text", "sentence", "transcription", "transcript", "normalized_text")


@dataclass(frozen=True)
class Utterance:
    id: str
    recording: Recording
    text: str
    language: str = ""


def load(source: str, subset: str | None = None, split: str = "test", limit: int | None = None) -> list[Utterance]:
    path = Path(source)
    if (path / "manifest.jsonl").is_file():
        path /= "manifest.jsonl"
    if path.is_file():
        utterances = _manifest(path)
    elif path.is_dir() and (chapters := sorted(path.rglob("*.trans.txt"))):
        utterances = _librispeech(chapters)
    elif path.suffix in (".json", ".jsonl"):
        raise InputError(f"{path} does not exist.")
    else:
        utterances = _data_set(source, subset, split)
    if not (found := list(islice(utterances, limit))):
        raise InputError(f"{source} holds no recordings.")
    return found


def name_of(source: str) -> str:
    path = Path(source).resolve()
    return path.parent.name if path.stem == "manifest" else path.stem if path.is_file() else path.name


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, with its place for error messages."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _find(folder: Path, name: str, place: str) -> Path:
    """macOS writes accents apart from their letters, and Windows writes backslashes."""
    slashed = name.replace("\\", "/")
    for spelling in (name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
        if (path := folder / Path(spelling).expanduser()).is_file():
            return path
    raise InputError(f"{place}: there is no file {folder / name}.")


def _manifest(path: Path) -> Iterator[Utterance]:
    for place, line in _lines(path):
        try:
            row = json.loads(line)
        except ValueError as error:
            raise InputError(f"{place}: not JSON ({error}). A manifest has one object on each line.") from None
        for key in ("audio_filepath", "text"):
            if not isinstance(row, dict) or not isinstance(row.get(key), str):
                raise InputError(f"{place}: '{key}' is missing, or is not a string.")
        if row.get("offset"):
            raise InputError(f"{place}: 'offset' is not supported. Each line is scored against its whole file.")
        recording = _find(path.parent, row["audio_filepath"], place)
        try:
            language = language_code(str(row["language"])) if row.get("language") else ""
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield Utterance(str(row.get("id", recording.stem)), recording, row["text"], language)


def _librispeech(chapters: list[Path]) -> Iterator[Utterance]:
    for chapter in chapters:
        for place, line in _lines(chapter):
            id, _, text = line.strip().partition(" ")
            yield Utterance(id, _find(chapter.parent, f"{id}.flac", place), text, "en")


def _data_set(name: str, subset: str | None, split: str) -> Iterator[Utterance]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is no manifest or LibriSpeech folder, and Hugging Face data sets need `pip install datasets`."
        ) from None
    try:
        rows = datasets.load_dataset(name, subset, split=split, streaming=True)
        columns = rows.features or {}
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is no manifest or LibriSpeech folder, nor a data set that loads: {error}") from None
    audio = next((key for key, kind in columns.items() if isinstance(kind, datasets.Audio)), None)
    text = next((key for key in _TEXT_COLUMNS if key in columns), None)
    if not audio or not text:
        raise InputError(f"{name} needs an audio column and one of {', '.join(_TEXT_COLUMNS)}. It has {list(columns)}.")
    for number, row in enumerate(rows.cast_column(audio, datasets.Audio(decode=False))):
        recording = row[audio]["bytes"] or datasets.utils.file_utils.xopen(row[audio]["path"], "rb").read()
        yield Utterance(str(row.get("id", number)), recording, row[text])
