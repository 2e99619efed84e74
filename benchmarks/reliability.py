"""The checks behind docs/reliability.md: python -m benchmarks.reliability CASE. The exit status is the verdict."""

import asyncio
import os
import random
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
import torch
import typer
from typer import Option

from benchmarks.results import pairs
from benchmarks.rig import ON_HEAD, Answer, Ask, Rig, local_cluster, until
from benchmarks.workload import flac, read
from deployments.names import STAGES
from engines.audio import RATE
from rayscribe import corpora
from rayscribe.scoring import Pair, Score

Case = StrEnum("Case", ["nodes", "faults", "overload", "soak"])


@dataclass(frozen=True)
class Trial:
    rig: Rig
    ask: Ask
    settings: dict[str, Any]
    clips: list[tuple[bytes, str]]
    """Each file, and what is said in it."""
    long: tuple[bytes, str]
    """Clips joined to 90 s or more, which is several windows and too large for gRPC."""
    clients: int
    requests: int
    seconds: float
    kills: int
    freeze: bool

    async def deploy(self, settings: dict[str, Any]) -> None:
        await asyncio.to_thread(self.rig.deploy, settings | self.settings)

    async def each(self, calls: Sequence[Callable[[], Awaitable[Any]]]) -> list[Any]:
        async def one(call: Callable[[], Awaitable[Any]]) -> Any:
            async with room:
                return await call()

        room = asyncio.Semaphore(self.clients)
        return await asyncio.gather(*map(one, calls))

    @asynccontextmanager
    async def load(self) -> AsyncIterator[list[Answer]]:
        """Clients that each wait for their reply. Leaving waits for those under way."""

        async def client() -> None:
            while running:
                answers.append(await self.ask(next(clips)[0]))

        answers: list[Answer] = []
        clips, running = cycle(self.clips), True
        async with asyncio.TaskGroup() as clients:
            for _ in range(self.clients):
                clients.create_task(client())
            yield answers
            running = False


def tally(answers: Sequence[Answer]) -> dict[str, int]:
    return dict(Counter(f"{each.status} {each.text}" if each.status != 200 else "200" for each in answers))


async def nodes(trial: Trial) -> bool:
    """Two workers of two logical GPUs each: scale up, lose one, update the config, and scale down."""
    rig, most = trial.rig, {"Features": 2, "Encoder": 3, "Decoder": 3}
    workers = [rig.add_worker(gpus=2) for _ in range(2)]
    settings: dict[str, Any] = {
        "device": "cpu",
        "precision": "int8",
        "logical_gpus": True,
        "ingress": {"resources": ON_HEAD},
    }
    for stage, gpu, target in zip(STAGES, (0.02, 0.3, 0.6), (0.01, 0.5, 0.5), strict=True):
        delays = {"upscale_delay_s": 2, "downscale_delay_s": 20}
        settings[stage.lower()] = {"gpu": gpu, "max_replicas": most[stage], "target_ongoing_requests": target, **delays}
    await trial.deploy(settings)

    def counts() -> dict[str, int]:
        return {stage: len(rig.replicas(stage)) for stage in STAGES}

    async with trial.load() as answers:
        print(f"scaled up to {most} in {await until(lambda: counts() == most):.0f} s")
        places = {stage: sorted(map(rig.place_of, rig.replicas(stage))) for stage in STAGES}
        print(f"nodes and GPUs: {places}")
        hosts = Counter(replica.node_id for stage in STAGES for replica in rig.replicas(stage))
        lost, before = max(workers, key=lambda worker: hosts[worker.node_id]), len(answers)
        await asyncio.to_thread(rig.cluster.remove_node, lost, allow_graceful=False)
        await until(lambda: len(answers) > before + 3 * trial.clients)
        print(f"lost a node with {hosts[lost.node_id]} replicas")
    print(f"scaled down in {await until(lambda: all(len(rig.replicas(stage, None)) == 1 for stage in STAGES)):.0f} s")
    print(f"answers {tally(answers)}, retries {dict(rig.metric('rayscribe_retries_total', 'stage'))}")

    same = {"max_replicas": 1}
    changed = {stage.lower(): settings[stage.lower()] | same for stage in STAGES} | {"precision": "fp32"}
    async with trial.load() as during_update:
        await asyncio.to_thread(rig.deploy, settings | trial.settings | changed)
    print(f"answers during an update to another precision {tally(during_update)}")
    apart = all(len(set(places[stage])) == most[stage] for stage in STAGES)
    return apart and all(answer.status == 200 and answer.text for answer in answers + during_update)


async def faults(trial: Trial) -> bool:
    """The requests go in rounds. In each, a replica is killed when a random number of them has been answered."""
    rig, chance, on_gpu = trial.rig, random.Random(0), torch.cuda.is_available()
    settings = {
        stage.lower(): {"min_replicas": 2, "max_replicas": 2, "gpu": gpu * on_gpu}
        for stage, gpu in zip(STAGES, (0.02, 0.15, 0.3), strict=True)
    }
    await trial.deploy(settings)
    start = time.perf_counter()
    sent = [trial.long if at % 25 == 3 else trial.clips[at % len(trial.clips)] for at in range(trial.requests)]
    files = list(dict.fromkeys(file for file, _ in sent))
    calm = dict(zip(files, await trial.each([partial(trial.ask, file) for file in files]), strict=True))
    answers: dict[int, Answer] = {}
    stopped: set[int] = set()
    victims = [stage for _ in range(trial.kills) for stage in chance.sample(STAGES, 3)][: trial.kills]

    def restored(stage: str) -> bool:
        return len({replica.pid for replica in rig.replicas(stage)} - stopped) == 2

    async def send(at: int, victim: int | None) -> None:
        answers[at] = await trial.ask(sent[at][0], stream=str(at % 2 == 1))
        if victim:
            stopped.add(victim)
            os.kill(victim, signal.SIGSTOP if trial.freeze else signal.SIGKILL)

    for stage, numbers in zip(victims, np.array_split(range(trial.requests), trial.kills), strict=True):
        await until(partial(restored, stage))
        victim, trigger = (
            chance.choice(rig.replicas(stage)).pid,
            chance.choice(numbers[: len(numbers) // 2 + 1].tolist()),
        )
        await trial.each([partial(send, at, victim if at == trigger else None) for at in numbers.tolist()])

    elapsed = time.perf_counter() - start
    differing = sum(answers[at].text != calm[file].text for at, (file, _) in enumerate(sent))
    before, after = (
        Score([Pair("", said, heard) for (_, said), heard in zip(sent, texts, strict=True)]).percent
        for texts in ([calm[file].text for file, _ in sent], [answers[at].text for at in range(len(sent))])
    )
    await asyncio.sleep(3)
    print(f"answers {tally([*answers.values()])} in {elapsed:.0f} s, with these stopped: {dict(Counter(victims))}")
    print(f"{differing} transcripts differ from the undisturbed ones. WER {before:.2f}% then, {after:.2f}% now")
    print(f"retries {dict(rig.metric('rayscribe_retries_total', 'stage'))}")
    print(f"slots {dict(rig.metric('rayscribe_cache_slots', 'stage'))}")
    answered = all(answer.status == 200 for answer in (*calm.values(), *answers.values()))
    return answered and (abs(after - before) <= 0.2 if on_gpu else not differing)


async def overload(trial: Trial) -> bool:
    """Poisson arrivals at ten times the peak, which waiting clients measure before and after."""

    def rate(answers: list[Answer], start: float, seconds: float) -> float:
        """Leaves out the first quarter, in which the queues fill."""
        done = [answer for answer in answers if answer.status == 200]
        return sum(start + seconds / 4 < answer.ended <= start + seconds for answer in done) / (0.75 * seconds)

    async def peak() -> float:
        async with trial.load() as answers:
            await asyncio.sleep(trial.seconds / 2)
        return rate(answers, answers[0].sent, trial.seconds / 2)

    await trial.deploy({})
    first, chance, clips, flood = await peak(), random.Random(0), cycle(trial.clips), []
    due = start = time.perf_counter()
    while (due := due + chance.expovariate(10 * first)) < start + trial.seconds:
        await asyncio.sleep(due - time.perf_counter())
        flood.append(asyncio.create_task(trial.ask(next(clips)[0])))
    answers = await asyncio.gather(*flood)
    held, second = rate(answers, start, trial.seconds), await peak()
    refused = [answer for answer in answers if answer.status != 200]
    median, worst = 1000 * np.percentile([answer.ended - answer.sent for answer in refused] or [0], [50, 99])
    print(f"peak {first:.2f} and {second:.2f} requests a second. Sent {len(flood) / trial.seconds:.1f} a second")
    share = held / max(first, second)
    print(f"served {held:.2f} a second, {share:.0%} of the higher peak. Answers {tally(answers)}")
    print(f"a refusal took {median:.0f} ms, and {worst:.0f} ms at p99")
    return share >= 0.9 and all(
        (each.status, each.text) == (429, "rate_limit_exceeded") and "Retry-After" in each.headers for each in refused
    )


async def soak(trial: Trial) -> bool:
    """Good, long and bad files, and clients that leave at random. The first of six rounds is the warm-up."""
    rig, chance = trial.rig, random.Random(0)

    async def mixed() -> str:
        clip = chance.choice(trial.clips)[0]
        kinds = {"good": clip, "long": trial.long[0], "junk": chance.randbytes(2 << 20), "cut": clip[:60], "empty": b""}
        (kind,) = chance.choices(list(kinds), (10, 2, 1, 1, 1))
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.expovariate(1) if chance.random() < 0.4 else None):
                return f"{kind} {(await trial.ask(kinds[kind], stream=str(chance.random() < 0.5))).status}"
        return "left"

    await trial.deploy({})
    replicas = {name: psutil.Process(rig.replicas(name)[0].pid) for name in ("Ingress", *STAGES)}
    outcomes: Counter[str] = Counter()
    sizes = []
    for _ in range(6):
        outcomes.update(await trial.each([mixed] * (trial.requests // 6)))
        await asyncio.sleep(5)
        await until(rig.idle, 60)
        usage = {name: (each.memory_full_info().pss >> 20, each.num_fds()) for name, each in replicas.items()}
        print(f"no slot used and nothing queued. MB and open files: {usage}")
        sizes.append(np.sum(list(usage.values()), axis=0))
    print(f"outcomes {dict(outcomes)}")
    expected = {"good 200", "long 200", "junk 400", "cut 400", "empty 400", "left"}
    return outcomes.keys() <= expected and sizes[-1][0] <= 1.05 * sizes[0][0] and sizes[-1][1] <= sizes[0][1] + 4


def main(
    case: Case,
    model: Annotated[str, Option(help="A hub name or a folder.")] = "openai/whisper-tiny",
    speech: Annotated[str, Option(help="A corpus that `rayscribe eval` reads.")] = "samples",
    requests: Annotated[int, Option(help="For faults and soak.")] = 500,
    clients: int = 32,
    kills: Annotated[int, Option(help="For faults.")] = 9,
    freeze: Annotated[bool, Option("--freeze", help="For faults: suspend replicas instead of killing them.")] = False,
    seconds: Annotated[float, Option(help="How long the overload lasts.")] = 60,
    setting: Annotated[list[str] | None, Option(help="A setting of Rayscribe's, as key=value.")] = None,
    logs: Annotated[bool, Option("--logs", help="Show the replicas' logs.")] = False,
) -> None:
    """Runs one check on a cluster of its own."""
    utterances = corpora.load(speech, limit=requests)
    clips = [(file.read_bytes() if isinstance(file := u.recording, Path) else file, u.text) for u in utterances]
    parts: list[tuple[np.ndarray, str]] = []
    for file, said in cycle(clips):
        parts.append((read(file), said))
        if sum(len(samples) for samples, _ in parts) > 90 * RATE:
            break
    long = flac(np.concatenate([samples for samples, _ in parts])), " ".join(said for _, said in parts)

    async def run(rig: Rig) -> bool:
        async with rig.client() as ask:
            trial = Trial(
                rig, ask, {"model": model} | pairs(setting), clips, long, clients, requests, seconds, kills, freeze
            )
            return await {"nodes": nodes, "faults": faults, "overload": overload, "soak": soak}[case](trial)

    with local_cluster(logs, num_gpus=0 if case == "nodes" else torch.cuda.device_count()) as rig:
        passed = asyncio.run(run(rig))
    print("passed" if passed else "FAILED")
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
