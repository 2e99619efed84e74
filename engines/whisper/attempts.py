"""Decodes one window: builds the prompt, judges the result, and tries again if it cannot be trusted."""

import zlib
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from torch import Tensor

from engines import seams
from engines.decoding.loop import StepLoop
from engines.options import Job
from engines.timing import StageTimes
from engines.transcript import Decoded, Segment, words_of
from engines.whisper.search import DETECT, Hypothesis, Search
from engines.whisper.segments import read_segments
from engines.whisper.tokenizer import TIME_STEP, Tokenizer

RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
UNSURE_LOGPROB = -1.0
NO_SPEECH_PROB = 0.6
REPETITIVE_RATIO = 2.4
LOOPING_RATIO = 12
FASTEST_CHARACTERS_A_SECOND = 30
SHORTEST_PHRASE = 0.3
LIKELY_LANGUAGE_BONUS = 4.0
"""In nats. A window leaves the recording's language only for one that is 55 times as likely."""


@dataclass(frozen=True)
class Attempt:
    segments: list[Segment]
    avg_logprob: float
    silent: bool
    looping: bool

    @property
    def trusted(self) -> bool:
        return self.silent or not (self.looping or self.avg_logprob < UNSURE_LOGPROB)


class WhisperDecoder:
    def __init__(
        self,
        loop: StepLoop[Search, Hypothesis],
        tokenizer: Tokenizer,
        context: int,
        benchmark_tokens: tuple[int, int] | None,
    ) -> None:
        self._loop = loop
        self._tokenizer = tokenizer
        self._context = context
        self._benchmark_tokens = benchmark_tokens

    def check_health(self) -> None:
        self._loop.check_health()

    def close(self) -> None:
        self._loop.close()

    async def __call__(self, states: Tensor, job: Job, more_in: float = 0) -> Decoded:
        asked = job.options.temperature
        attempts: list[Attempt] = []
        times = StageTimes()
        retries = [retry for retry in RETRY_TEMPERATURES if retry > asked]
        for temperature in (asked, *(retries[1:2] if job.doubtful else retries)):
            search = self._search(states, job, temperature)
            hypothesis = await self._loop(search, None if attempts else more_in)
            times.record("decoder", hypothesis.seconds, hypothesis.batch)
            attempts.append(self._judge(hypothesis, job, temperature))
            if self._benchmark_tokens:
                return Decoded(attempts[0].segments, times)
            if attempts[-1].trusted:
                break
        best = max(attempts, key=lambda attempt: (attempt.trusted, not attempt.looping, attempt.avg_logprob))
        return Decoded([] if best.silent else best.segments, times)

    def _search(self, states: Tensor, job: Job, temperature: float) -> Search:
        tokenizer, options = self._tokenizer, job.options
        bias = np.full(len(tokenizer.language_ids), -np.inf if options.languages else 0, np.float32)
        for code, id in tokenizer.languages.items():
            if code in options.languages or code == job.likely_language:
                bias[id - tokenizer.language_ids.start] = LIKELY_LANGUAGE_BONUS * (code == job.likely_language)

        prompt = [tokenizer.start]
        # A prompt can be what misleads the model, so the late retries go without it.
        if temperature <= max(0.5, options.temperature) and (
            context := tokenizer.context(options.prompt, options.keywords, self._context // 2 - 1)
        ):
            prompt = [tokenizer.previous, *context, tokenizer.start]
        if tokenizer.multilingual:
            prompt.append(tokenizer.languages[options.languages[0]] if len(options.languages) == 1 else DETECT)
            prompt.append(tokenizer.translate if options.task == "translate" else tokenizer.transcribe)
        if not options.segment_times:
            prompt.append(tokenizer.no_timestamps)

        min_length, max_length = len(prompt) + 2, self._context
        if self._benchmark_tokens:
            fewest, most = self._benchmark_tokens
            max_length = min(len(prompt) + fewest + job.seed % (most - fewest + 1), self._context)
            min_length = max_length + 1
        return Search(
            states=states,
            frames=max(1, int(job.seconds / TIME_STEP)),
            prompt=prompt,
            language_bias=bias,
            min_length=min_length,
            max_length=max_length,
            timestamps=options.segment_times,
            last_opening=tokenizer.first_timestamp + round((job.speech_end - SHORTEST_PHRASE) / TIME_STEP),
            beam_size=1 if temperature else options.beam_size,
            temperature=temperature,
            seed=job.seed + round(temperature * 1e6),
        )

    def _judge(self, hypothesis: Hypothesis, job: Job, temperature: float) -> Attempt:
        tokenizer = self._tokenizer
        segments = read_segments(hypothesis, tokenizer, job.seconds)
        text = "".join(segment.text for segment in segments)
        ratio = len(text.encode()) / len(zlib.compress(text.encode()))
        avg_logprob = fmean(hypothesis.logprobs)
        out_of_room = hypothesis.tokens[-1] != tokenizer.end
        # People do repeat themselves. A loop also fails to end, says more than fits, or does nothing else.
        too_fast = len(text) > FASTEST_CHARACTERS_A_SECOND * job.seconds
        looping = ratio > (REPETITIVE_RATIO if out_of_room or too_fast else LOOPING_RATIO)
        silent = hypothesis.no_speech_prob > NO_SPEECH_PROB and (job.doubtful or avg_logprob < UNSURE_LOGPROB)

        if (looping or out_of_room) and not self._benchmark_tokens:
            segments = seams.first_words(segments, _before_repeats([word.text for word in words_of(segments)[:-1]]))

        language = "en"
        if tokenizer.multilingual:
            language = tokenizer.language_of(hypothesis.prompt[hypothesis.prompt.index(tokenizer.start) + 1])
        scored = [
            replace(
                segment,
                language=language,
                temperature=temperature,
                avg_logprob=avg_logprob,
                compression_ratio=ratio,
                no_speech_prob=hypothesis.no_speech_prob,
            )
            for segment in segments
        ]
        return Attempt(scored, avg_logprob, silent, looping)


def _before_repeats(words: list[str]) -> int:
    """How many words are left if the phrase that the text ends by repeating is said only once."""
    kept = len(words)
    for period in range(1, len(words) // 3 + 1):
        end = len(words)
        while end > period and words[end - 1] == words[end - 1 - period]:
            end -= 1
        if len(words) - end >= 2 * period:
            kept = min(kept, end)
    return kept
