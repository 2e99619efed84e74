"""Which files are recordings, what their outputs are called, and when those are made again. No model is needed."""

import os
import shutil
import unicodedata
from contextlib import ExitStack
from pathlib import Path

import pytest
from speech import CLIPS

from engines.errors import ConfigError, InputError
from rayscribe.ledger import NAME, Ledger
from rayscribe.outputs import Outputs
from rayscribe.progress import Meter
from rayscribe.sources import Found


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def put(*names, content=None):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_bytes(content or os.fsencode(name))


def find(*given):
    return Found(list(map(Path, given)), ExitStack())


def run(*given, folder="out", recipe="", formats=("text",), overwrite=False):
    """Writes each recording's bytes as its transcript, and returns the stems of those that were due."""
    sources = find(*given).sources
    with Ledger(Path(folder)) as ledger:
        outputs = Outputs(Path(folder), ledger, dict.fromkeys(formats, recipe), sources, overwrite)
        jobs = [job for job in map(outputs.plan, sources) if job.formats]
        for job in jobs:
            outputs.write(job, dict.fromkeys(job.formats, job.source.path.read_text(errors="replace")))
    return [job.stem for job in jobs]


def test_what_a_real_folder_holds():
    put("in/A.WAV", "in/._A.WAV", "in/.git/b.wav", "in/@eaDir/c.wav", "in/sub/d.mp3", "beside.wav", "../far/e.ogg")
    put("in/cover.jpg", "in/notes.txt", "in/A.WAV.srt", "in/code.ts", "in/README")
    put("in/voicemail", content=CLIPS[0].recording.read_bytes())
    for link, target in {"loop": ".", "up": "..", "also": "sub", "far": "../../far", "self": "self"}.items():
        Path("in", link).symlink_to(target)
    Path("../far/back").symlink_to("../here/in")
    Path("in/lost.wav").symlink_to("nowhere")
    os.mkfifo("in/pipe.wav")
    found = find("in", "in/sub", "in/A.WAV")
    names = ["in/A.WAV", "in/lost.wav", "in/sub/d.mp3", "in/voicemail", "in/far/e.ogg"]
    assert [str(source.label) for source in found.sources] == names
    assert found.passed_over == {".jpg": 1, ".txt": 1, ".srt": 1, ".ts": 1, "": 2, ".wav": 1}


def test_the_tree_is_mirrored():
    put("in/sub/a.wav", "../far/deep/b.wav", "../c.wav")
    assert run("in", "../far", "../c.wav") == ["c.wav", "in/sub/a.wav", "far/deep/b.wav"]
    assert run("in/sub/a.wav") == []
    assert run("in", folder="in") == ["sub/a.wav"]


def test_no_two_recordings_share_an_output():
    accents = [unicodedata.normalize(form, "é.wav") for form in ("NFC", "NFD")]
    odd = ["a\nb.wav", os.fsdecode(b"\xff.wav"), "語" * 83 + "1.wav", "語" * 83 + "2.wav", "a.wav.verbose"]
    given = [f"../x/in/{name}" for name in ("a.wav", "a.mp3", "A.wav", *accents, *odd)] + ["../y/in/a.wav"]
    put(*given)
    formats = ("json", "verbose_json")
    assert len(run(*given, formats=formats)) == len(given)
    assert len({unicodedata.normalize("NFC", path.name.lower()) for path in Path("out").glob("[!.]*")}) == 2 * len(
        given
    )
    assert run(*reversed(given), formats=formats) == []


def test_names_hold_when_files_are_added_or_gone():
    put("../x/in/a.wav", "../y/in/a.wav")
    assert run("../y/in") == ["in/a.wav"]
    assert run("../x/in", "../y/in") == ["in/a.wav~2"]
    shutil.rmtree("../y")
    put("../x/in/A.wav")
    assert run("../x/in") == ["in/A.wav~3"]
    assert Path("out/in/a.wav.txt").read_text() == "../y/in/a.wav"


def test_outputs_follow_a_recording_that_moved():
    put("../x/in/a.wav")
    run("../x/in", formats=("text", "srt"))
    Path("../x").rename("../y")
    assert run("../y/in") == []
    put("../x/in/a.wav", content=b"another")
    assert run("../x/in") == ["in/a.wav~2"]


def test_a_change_is_seen_by_content():
    put("a.wav", content=b"one")
    run("a.wav")
    os.utime("a.wav", (1, 1))
    assert run("a.wav") == []
    before = os.stat("a.wav").st_ctime_ns
    while os.stat("a.wav").st_ctime_ns == before:
        put("a.wav", content=b"two")
        os.utime("a.wav", (1, 1))
    assert (run("a.wav"), Path("out/a.wav.txt").read_text()) == (["a.wav"], "two")
    assert run("a.wav", recipe="another model") == ["a.wav"]
    Path("out/a.wav.txt").unlink()
    assert run("a.wav", recipe="another model") == ["a.wav"]


def test_the_users_files_are_kept():
    put("a.wav", "out/a.wav.txt")
    with pytest.raises(InputError, match="not written by this command"):
        run("a.wav")
    with pytest.raises(InputError, match="is an input"):
        run("a.wav", "out/a.wav.txt", overwrite=True)
    assert run("a.wav", overwrite=True) == ["a.wav"]
    put("out/a.wav.txt", content=b"corrected")
    assert run("a.wav") == []
    put("a.wav", content=b"recorded again")
    with pytest.raises(InputError, match="has been edited"):
        run("a.wav")
    assert Path("out/a.wav.txt").read_text() == "corrected"


def test_a_kill_between_the_entry_and_its_output():
    put("in/a.wav", content=b"old")
    run("in")
    old = Path("out", NAME).read_bytes()
    put("in/a.wav", content=b"newer")
    run("in")
    unbroken = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    put(f"out/{NAME}", content=old + Path("out", NAME).read_bytes() + b'{"stem": "in/')
    put("out/in/a.wav.txt", "out/in/.rayscribe.part", content=b"old")
    assert run("in") == ["in/a.wav"]
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == unbroken


def test_one_run_at_a_time():
    with Ledger(Path("out")), pytest.raises(ConfigError, match="Another run"):
        Ledger(Path("out"))
    assert not Path("out").exists()


def test_time_left_goes_by_audio_that_was_transcribed(monkeypatch, capsys):
    monkeypatch.setattr("time.monotonic", lambda: now)
    now, (short, bad, long) = 0, map(Path, ("a\x1b[2J", "b", "c"))
    with Meter({short: 10, bad: 500, long: 90}) as meter:
        meter.drop(bad)
        now = 10
        meter.finish(short)
        now = 50
        meter.reach(long, 70)
    lines = ["[2/3 files, 0:01:30 left] a\\x1b[2J", "[2/3 files, 0:00:12 left] c is at 0:01:10"]
    assert capsys.readouterr().err.splitlines() == lines
