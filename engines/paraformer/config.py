"""What is read of config.yaml, under FunASR's names and with its defaults. A choice that is not run here is refused."""

import reprlib
from pathlib import Path
from typing import Annotated, Literal, Self

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from engines.audio import RATE
from engines.errors import ConfigError

Size = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]


class Frontend(BaseModel):
    fs: Literal[16000] = 16000
    window: Literal["hamming", "hanning", "povey", "rectangular", "blackman"] = "hamming"
    n_mels: int = Field(80, ge=3)
    frame_length: int = Field(25, ge=1, le=1000)
    frame_shift: Size = 10
    lfr_m: Size = 1
    lfr_n: Size = 1
    snip_edges: Literal[True] = True
    upsacle_samples: Literal[True] = True

    @property
    def columns(self) -> int:
        return self.n_mels * self.lfr_m

    @property
    def frame_samples(self) -> int:
        return self.frame_length * RATE // 1000

    @property
    def state_seconds(self) -> float:
        return self.frame_shift * self.lfr_n / 1000


class Stack(BaseModel):
    """What the encoder's and the decoder's sections share."""

    attention_heads: Size = 4
    linear_units: Size = 2048
    num_blocks: int = Field(6, ge=1, le=1000)
    kernel_size: Size
    sanm_shfit: Count | None = 0
    normalize_before: Literal[True] = True
    concat_after: Literal[False] = False
    lora_list: None = None

    @property
    def looks_back(self) -> int:
        """How many of the memory's taps lie before the present one."""
        half = (self.kernel_size - 1) // 2
        return half + (half if self.sanm_shfit is None else self.sanm_shfit)

    @model_validator(mode="after")
    def _memory_holds_the_present(self) -> Self:
        if self.looks_back >= self.kernel_size:
            raise ValueError(f"sanm_shfit {self.sanm_shfit} is too large for kernel_size {self.kernel_size}")
        return self


class EncoderStack(Stack):
    output_size: Size = 256
    kernel_size: Size = 11
    input_layer: Literal["pe"]
    positionwise_layer_type: Literal["linear"] = "linear"
    selfattention_layer_type: Literal["sanm"] = "sanm"
    interctc_use_conditioning: Literal[False] = False


class DecoderStack(Stack):
    kernel_size: Size = 21
    att_layer_num: int = Field(6, ge=1, le=1000)


class Cif(BaseModel):
    l_order: Count
    r_order: Count
    threshold: float = Field(1, ge=1, le=1)
    smooth_factor: float = Field(1, gt=0, le=1)
    noise_threshold: float = Field(0, ge=0)
    tail_threshold: float = Field(gt=0, lt=1)


class Marks(BaseModel):
    """The ids that stand for no text."""

    blank_id: int = 0
    sos: int = 1
    eos: int = 2


class Config(BaseModel):
    """The second name of each part is the one from before FunASR 1.0."""

    model: Literal["Paraformer", "paraformer"]
    frontend: Literal["WavFrontend", "wav_frontend"]
    encoder: Literal["SANMEncoder", "sanm"]
    predictor: Literal["CifPredictorV2", "cif_predictor_v2"]
    decoder: Literal["ParaformerSANMDecoder", "paraformer_decoder_sanm"]
    tokenizer: Literal["CharTokenizer"] = "CharTokenizer"
    normalize: None = None
    model_conf: Marks = Marks()
    frontend_conf: Frontend
    encoder_conf: EncoderStack
    predictor_conf: Cif
    decoder_conf: DecoderStack

    @property
    def width(self) -> int:
        return self.encoder_conf.output_size

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        for heads in (self.encoder_conf.attention_heads, self.decoder_conf.attention_heads):
            if self.width % heads:
                raise ValueError(f"attention_heads {heads} does not divide output_size {self.width}")
        if self.frontend_conf.columns % 2:
            raise ValueError("n_mels times lfr_m must be even")
        return self


def read_config(path: Path) -> Config:
    try:
        return Config.model_validate(yaml.safe_load(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            cause = f"it has no {key}"
        elif first["type"] == "value_error":
            cause = str(first["ctx"]["error"])
        else:
            cause = f"{key or 'its content'} is {reprlib.repr(first['input'])}. {first['msg']}"
        raise ConfigError(f"model: {path} is not that of an offline Paraformer that can be run: {cause}") from None
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"model: {path} could not be read as plain YAML: {' '.join(str(error).split())}") from None
