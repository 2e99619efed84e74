"""A small Paraformer with seeded weights, in FunASR's file layout. Its text is nonsense that depends on the audio."""

import json
import string
import zlib
from pathlib import Path

import numpy as np
import torch
import yaml

from engines.paraformer.cif import Predictor
from engines.paraformer.config import Config
from engines.paraformer.decoder import Decoder
from engines.paraformer.encoder import Encoder

CONFIG = {
    "model": "Paraformer",
    "model_conf": {"ctc_weight": 0.0, "predictor_bias": 1},
    "frontend": "WavFrontend",
    "frontend_conf": {"fs": 16000, "window": "hamming", "n_mels": 80, "lfr_m": 7, "lfr_n": 6, "dither": 1.0},
    "encoder": "SANMEncoder",
    "encoder_conf": {"output_size": 64, "linear_units": 128, "num_blocks": 3, "input_layer": "pe", "kernel_size": 11},
    "predictor": "CifPredictorV2",
    "predictor_conf": {"idim": 64, "threshold": 1.0, "l_order": 1, "r_order": 1, "tail_threshold": 0.45},
    "decoder": "ParaformerSANMDecoder",
    "decoder_conf": {"linear_units": 128, "num_blocks": 2, "att_layer_num": 2, "kernel_size": 11},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"unk_symbol": "<unk>", "split_with_space": True},
}
PIECES = [
    *("<blank>", "<s>", "</s>"),
    *map(chr, range(0x4E00, 0x4E40)),
    *string.ascii_lowercase,
    *(first + second + end for first in "bdst" for second in "aeio" for end in ("", "@@")),
    *("it's", "7", "<unk>"),
]


def save(folder, config=CONFIG, pieces=PIECES, network=None) -> Path:
    """`network` is the module whose weights are seeded and saved, in place of Rayscribe's own."""
    folder, parsed = Path(folder), Config.model_validate(config)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("meta"):
        network = network or torch.nn.ModuleDict(
            {"encoder": Encoder(parsed), "predictor": Predictor(parsed), "decoder": Decoder(parsed, len(pieces))}
        )
    torch.save({name: _seeded(name, like.shape) for name, like in network.state_dict().items()}, folder / "model.pt")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "tokens.json").write_text(json.dumps(pieces, ensure_ascii=False), "utf-8")
    (folder / "am.mvn").write_text(_cmvn(parsed.frontend_conf.columns))
    return folder


def _seeded(name, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name == "predictor.cif_output.bias":
        return torch.full(shape, -1.0)  # About as many tokens a second as in speech.
    if len(shape) > 1:
        return values / shape[1:].numel() ** 0.5
    return values / 10 + name.endswith("weight")


def _cmvn(columns):
    random = np.random.default_rng(0)
    shift, scale = (" ".join(f"{x:.6f}" for x in random.uniform(*ends, columns)) for ends in ((-15, -13), (0.2, 0.3)))
    return (
        f"<Nnet> \n<Splice> {columns} {columns}\n[ 0 ]\n"
        f"<AddShift> {columns} {columns} \n<LearnRateCoef> 0 [ {shift} ]\n"
        f"<Rescale> {columns} {columns}\n<LearnRateCoef> 0 [ {scale} ]\n</Nnet> \n"
    )
