"""Peak memory of the served graph on a short and a long recording: python -m benchmarks.memory [MODEL]"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openai
import psutil

from benchmarks.workload import flac, read
from deployments.launch import serving_settings
from engines.audio import RATE
from rayscribe import corpora

RECORDINGS = ((10, 0), (10, 100), (100, 100))
"""Minutes, and the megabytes that the file is padded to, which tells the cost of length from that of size."""


def megabytes(root: int) -> float:
    """Proportional set size, so that memory which the processes share counts once."""
    total = 0
    for process in psutil.Process(root).children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def padded(file: bytes, size: int) -> bytes:
    """With FLAC padding blocks after its first header block."""
    block = b"\x01" + (2**20 - 4).to_bytes(3) + bytes(2**20 - 4)
    return file[:42] + block * ((size - len(file)) >> 20) + file[42:]


def main(model: str = "auto") -> None:
    speech = np.concatenate([read(utterance.recording) for utterance in corpora.load("samples")])
    print("| recording | upload | peak memory | time |\n|---|---|---|---|")
    with serving_settings({"model": model}, sys.stderr) as server, ThreadPoolExecutor(1) as pool:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=None)
        for minutes, size in RECORDINGS:
            file = padded(flac(np.resize(speech, minutes * 60 * RATE)), size << 20)
            start, peak = time.perf_counter(), 0.0
            request = pool.submit(client.audio.transcriptions.create, file=file, model="whisper-1")
            while not request.done():
                peak = max(peak, megabytes(server.process.pid))
                time.sleep(1)
            request.result()
            print(
                f"| {minutes} min | {len(file) / 2**20:.0f} MB | {peak:.0f} MB | {time.perf_counter() - start:.0f} s |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
