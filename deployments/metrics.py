"""The service's Prometheus metrics, which Ray exports as `ray_rayscribe_*`. docs/deployment.md lists them.

Call these inside a replica, so that Serve adds the labels `application`, `deployment` and `replica`. `model` is the
name of a model that is served, never a client's text. `stage` is "ingress", "features", "encoder" or "decoder".
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from ray.serve.metrics import Counter, Gauge, Histogram

from engines.transcript import Transcript

type Reading = Callable[[], float]
"""Called once a second from another thread, so it only reads: `len` of a list, say."""

NO_MODEL = "none"
"""For a request that ends before its model is known."""

# Ray takes each value to be the middle of its bucket, so these are narrow, and the usual batch sizes are middles.
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)] + [1000, 3000]
_SIZES = [size + 0.5 for size in (0, 1, 2, 3, 4, 6, 9, 13, 18, 27, 36, 54, 73, 109, 146, 220, 291, 476)]

logger = logging.getLogger("ray.serve")


class _Metrics:
    def __init__(self) -> None:
        def define(kind: Any, name: str, labels: str, description: str, **options: Any) -> Any:
            return kind(f"rayscribe_{name}", description, tag_keys=("model", *labels.split()), **options)

        self.requests = define(Counter, "requests", "status", "Audio requests that have ended.")
        self.refusals = define(Counter, "refusals", "reason", "Requests that were turned away.")
        self.retries = define(Counter, "retries", "stage", "Calls to a stage that were made again.")
        self.audio = define(Counter, "audio_seconds", "", "Audio transcribed.")
        self.latency = define(Histogram, "request_seconds", "", "From upload to last word.", boundaries=_SECONDS)
        self.stage = define(Histogram, "stage_seconds", "stage", "Summed over a request.", boundaries=_SECONDS)
        self.batch = define(Histogram, "batch_size", "stage", "A request's largest batch.", boundaries=_SIZES)
        self.queue = define(Gauge, "queue_depth", "stage", "Work that waits for a stage or is in it.")
        self.used = define(Gauge, "cache_used_slots", "stage cache", "Slots in use.")
        self.slots = define(Gauge, "cache_slots", "stage cache", "Slots in all.")


_metrics = cache(_Metrics)


def record_transcript(model: str, transcript: Transcript, seconds: float) -> None:
    """The API calls this for each finished transcript."""
    metrics, labels, times = _metrics(), {"model": model}, transcript.times
    metrics.latency.observe(seconds, labels)
    if transcript.duration > 0:
        metrics.audio.inc(transcript.duration, labels)
    for stage, spent in times.seconds.items():
        labels = {"model": model, "stage": stage}
        metrics.stage.observe(spent, labels)
        if batch := times.batch.get(stage):
            metrics.batch.observe(batch, labels)


def count_request(model: str, status: int) -> None:
    """The API calls this however an audio request ends."""
    _metrics().requests.inc(1, {"model": model, "status": str(status)})


def count_refusal(model: str, reason: str) -> None:
    """The API calls this for each refusal that it sends, so the stage that refuses does not."""
    _metrics().refusals.inc(1, {"model": model, "reason": reason})


def count_retry(model: str, stage: str) -> None:
    """Whoever repeats a call to `stage`, because its replica was lost, calls this each time."""
    _metrics().retries.inc(1, {"model": model, "stage": stage})


def watch_queue(model: str, stage: str, depth: Reading) -> None:
    """A replica calls this once, as it starts. `depth` is the backlog of `stage` there."""
    _watch(_metrics().queue, depth, {"model": model, "stage": stage})


def watch_cache(model: str, stage: str, kind: Literal["decoder", "handoff"], used: Reading, slots: int) -> None:
    """A replica calls this once for each pool of slots that it owns. An empty pool is left out."""
    if slots:
        labels = {"model": model, "stage": stage, "cache": kind}
        _watch(_metrics().used, used, labels)
        _watch(_metrics().slots, lambda: slots, labels)


def _watch(gauge: Gauge, read: Reading, labels: dict[str, str]) -> None:
    """Sampling costs a request nothing, and Ray forgets a gauge that is not set again."""

    def sample() -> None:
        while True:
            try:
                gauge.set(read(), labels)
            except Exception:
                logger.exception("A gauge could not be read")
            time.sleep(1)

    threading.Thread(target=sample, name="gauge", daemon=True).start()
