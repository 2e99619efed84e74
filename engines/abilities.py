"""What a model can be asked for. Anything else is refused by name."""

from dataclasses import dataclass
from typing import Literal

from engines.errors import InputError
from engines.languages import NAMES
from engines.options import Options

Option = Literal["language", "prompt", "keywords", "temperature", "beam_size"]


@dataclass(frozen=True)
class Abilities:
    """Every model gives segment times, word times and log-probabilities."""

    model: str
    family: str
    languages: tuple[str, ...]
    """Codes of the languages that it was trained on."""
    window_samples: int
    """The longest input that the encoder takes."""
    options: tuple[Option, ...] = ()
    translates: bool = False
    times_beams: bool = True

    def check(self, options: Options) -> None:
        if options.task == "translate" and not self.translates:
            raise InputError(
                f"{self.model} was not trained to translate. Use one that was, by the server's `model` or `models` "
                "setting, such as openai/whisper-large-v3.",
                "model",
            )
        used: dict[Option, object] = {
            "language": options.languages,
            "prompt": options.prompt.strip(),
            "keywords": options.keywords,
            "temperature": options.temperature,
            "beam_size": options.beam_size > 1,
        }
        for name, value in used.items():
            if value and name not in self.options:
                raise InputError(f"{self.model} does not take {name}. Leave it out.", name)
        if options.beam_size > 1 and options.segment_times and not self.times_beams:
            raise InputError(
                "With decoder_backend tensorrt_llm, beam_size above 1 needs response_format json or text.", "beam_size"
            )
        for code in options.languages:
            if code not in self.languages:
                raise InputError(f"{self.model} does not know {NAMES[code].title()}.", "language")
