import json
import shutil
import unicodedata

import datasets
import pytest
from speech import CLIPS, SAMPLES, TEXTS, run_command

from benchmarks.workload import save_random_model
from engines.errors import InputError
from rayscribe import corpora
from rayscribe.scoring import Pair, Score

TINY = ("--model", "openai/whisper-tiny.en")


def test_transcribe():
    result = run_command("transcribe", CLIPS[1].recording, *TINY)
    assert (result.exit_code, result.stdout.endswith("young man.\n")) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((SAMPLES / "README.md", *TINY), "could not be read as audio"),
        ((CLIPS[1].recording, *TINY, "--language", "fr"), "does not know French"),
        ((CLIPS[1].recording, "--url", "127.0.0.1:1"), "No answer from"),
    ],
)
def test_an_error_is_one_line(arguments, cause):
    result = run_command("transcribe", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--url", "127.0.0.1:1"), "No answer from"),
        (("--url", "127.0.0.1:99999"), "not a URL"),
        (("--rate", 1, "--concurrency", 1), "not both"),
        (("--field", "stream"), "name=value"),
    ],
)
def test_load_names_what_is_wrong(options, cause):
    result = run_command("load", CLIPS[1].recording, *options)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_turbo_refuses_to_translate_and_names_the_setting(tmp_path):
    model = save_random_model(tmp_path, "openai/whisper-tiny", decoder_layers=1)
    result = run_command("transcribe", CLIPS[1].recording, "--model", model, "--translate")
    assert result.exit_code == 2
    assert "`model` or `models` setting" in result.stderr


def test_eval_writes_reports_and_holds_to_a_maximum(tmp_path):
    result = run_command("eval", SAMPLES, *TINY, "--output-dir", tmp_path, "--max-wer", 30, "--beam-size", 2)
    assert result.exit_code == 0
    assert (tmp_path / "recogs-samples.txt").read_text().count("ref=") == 5
    assert (tmp_path / "errs-samples.txt").read_text().startswith(result.stdout.splitlines()[0])
    assert "24.7 s of audio" in (tmp_path / "rtf-samples.txt").read_text()
    assert run_command("eval", SAMPLES, *TINY, "--output-dir", tmp_path, "--max-wer", 0.1).exit_code == 1


def test_scores():
    score = Score([Pair("a", "MISTER Smith had twenty red cats at home", "Mr. Smyth had 20 cats at home today.")])
    assert score.summary == "WER 37.50% (1 substitutions, 1 insertions, 1 deletions in 8 words)"
    assert "(smith->smyth) had 20 (red->*)" in score.error_report()
    assert Score([Pair("b", "甚至出现交易", "甚至，出现交一。", "zh")], "auto").summary.startswith("CER 16.67%")


def test_a_manifest_as_people_save_it(tmp_path):
    (tmp_path / "clips").mkdir()
    shutil.copy(CLIPS[0].recording, tmp_path / "clips/réunion.flac")
    names = ["clips/réunion.flac", unicodedata.normalize("NFD", "clips\\réunion.flac")]
    lines = [json.dumps({"audio_filepath": name, "text": "déjà\u2028vu"}, ensure_ascii=False) for name in names]
    (tmp_path / "list.jsonl").write_text("\n \n".join(lines) + "\n\n", "utf-8-sig", newline="\r\n")
    expected = corpora.Utterance("réunion", tmp_path / "clips/réunion.flac", "déjà\u2028vu")
    assert corpora.load(str(tmp_path / "list.jsonl")) == [expected, expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "not JSON"),
        ('{"audio_filepath": "a.wav"}', "'text'"),
        ('{"audio_filepath": "a.wav", "text": ""}', "no file"),
    ],
)
def test_a_bad_manifest_line_is_named(tmp_path, line, cause):
    (tmp_path / "list.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(InputError, match=rf"list\.jsonl, line 2: .*{cause}"):
        corpora.load(str(tmp_path / "list.jsonl"))


def test_a_librispeech_folder(tmp_path):
    (chapter := tmp_path / "84/121").mkdir(parents=True)
    shutil.copy(CLIPS[1].recording, chapter / "84-121-0000.flac")
    (chapter / "84-121.trans.txt").write_text("84-121-0000 HE WAS\n")
    assert corpora.load(str(tmp_path)) == [
        corpora.Utterance("84-121-0000", chapter / "84-121-0000.flac", "HE WAS", "en")
    ]


def test_a_hugging_face_data_set(tmp_path):
    files = [clip.recording.read_bytes() for clip in CLIPS]
    rows = datasets.Dataset.from_dict({"audio": [{"bytes": file, "path": None} for file in files], "sentence": TEXTS})
    rows.cast_column("audio", datasets.Audio()).to_parquet(tmp_path / "test.parquet")
    assert [(row.recording, row.text) for row in corpora.load(str(tmp_path))] == list(zip(files, TEXTS, strict=True))
