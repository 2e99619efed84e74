"""Many live streams at once: how soon the text comes, and how it compares with the same audio sent as files."""

import asyncio
import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor
from typer import Option

from benchmarks.results import pairs
from benchmarks.workload import flac, read
from deployments.launch import serving_settings
from engines.audio.container import Upload
from engines.hub import fetch
from rayscribe import corpora
from rayscribe.live_load import LiveLoad
from rayscribe.load import sender
from rayscribe.scoring import Pair, Score

_WIDTH, _ENCODER_LAYERS = 1280, 32


def save_base_as_turbo(folder: Path) -> Path:
    """whisper-base's trained weights inside turbo's width and encoder. It says what base says, at turbo's cost.

    Drafts depend on the words, so random weights cannot stand in. The residual stream's new channels hold the mean of
    the old ones, so a norm differs only by a constant. The new encoder layers work on random weights and add nothing.
    The decoder keeps base's six layers, against turbo's four.
    """
    source = fetch("openai/whisper-base", ["*.json", "model.safetensors"])
    config, seeded = json.loads((source / "config.json").read_bytes()), torch.Generator().manual_seed(0)
    width, weights = config["d_model"], load_file(source / "model.safetensors")

    def widened(name: str, weight: Tensor) -> Tensor:
        wide = torch.zeros([{width: _WIDTH, 4 * width: 4 * _WIDTH}.get(size, size) for size in weight.shape])
        wide[tuple(map(slice, weight.shape))] = weight * (width / _WIDTH) ** (0.5 * ("layer_norm.weight" in name))
        if "embed" in name:
            wide[:, width:] = weight.mean(1, keepdim=True)
        elif "out_proj" in name or "fc2" in name:
            wide[width:] = wide[:width].mean(0)
        return wide.half()

    grown = {name: widened(name, weight.float()) for name, weight in weights.items()}
    for name in [name for name in grown if "encoder.layers.0." in name]:
        noise = torch.randn(grown[name].shape, generator=seeded) / 50 * ("out_proj" not in name and "fc2" not in name)
        for layer in range(config["encoder_layers"], _ENCODER_LAYERS):
            grown[name.replace(".0.", f".{layer}.")] = noise.half()
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config |= {"d_model": _WIDTH, "encoder_layers": _ENCODER_LAYERS}
    for part in ("encoder", "decoder"):
        config |= {f"{part}_attention_heads": _WIDTH // 64, f"{part}_ffn_dim": 4 * _WIDTH}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(grown, folder / "model.safetensors")
    return folder


async def measure(url: str, speech: list[str], streams: list[int], seconds: float) -> None:
    utterances = [each for source in speech for each in corpora.load(source)]
    clips = [read(each.recording) for each in utterances]

    def score(heard: list[tuple[list[int], str]]) -> str:
        return Score([Pair("", " ".join(utterances[at].text for at in played), text) for played, text in heard]).summary

    async def as_a_file(played: list[int]) -> tuple[list[int], str]:
        file = await asyncio.to_thread(flac, np.concatenate([clips[at] for at in played]))
        return played, json.loads((await send(Upload(np.frombuffer(file, np.uint8)))).body)["text"]

    async with sender(url, [("language", "en")]) as send:
        for count in streams:
            load = await LiveLoad(url, {"language": "en"}, clips).run(count, seconds)
            files = await asyncio.gather(*(as_a_file(played) for played, _ in load.heard))
            print(load.summary, f"live: {score(load.heard)}", f"as files: {score(files)}\n", sep="\n", flush=True)


def main(
    speech: Annotated[list[str], typer.Argument(help="English corpora that `rayscribe eval` reads.")],
    model: Annotated[str, Option(help="A Whisper checkpoint, or `base-as-turbo`.")] = "auto",
    streams: Annotated[list[int] | None, Option(help="At once. May be repeated. 200 by default.")] = None,
    seconds: Annotated[float, Option(help="Of each stream, at least.")] = 30,
    setting: Annotated[list[str] | None, Option(help="A setting of Rayscribe's, as key=value.")] = None,
) -> None:
    with TemporaryDirectory() as folder:
        checkpoint = str(save_base_as_turbo(Path(folder))) if model == "base-as-turbo" else model
        with serving_settings({"model": checkpoint, **pairs(setting)}, sys.stderr) as server:
            asyncio.run(measure(server.url, speech, streams or [200], seconds))


if __name__ == "__main__":
    typer.run(main)
