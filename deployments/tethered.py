"""`serve run` on a new, private cluster, which ends if the application fails to start or standard input closes."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable

import ray
from ray import serve
from ray.serve.scripts import cli

from deployments import privacy


def _parent_leaves() -> bool:
    os.read(0, 1)
    return True


def _start_fails() -> bool:
    while True:
        time.sleep(2)
        for application in serve.status().applications.values() if ray.is_initialized() else ():
            if application.status == "RUNNING":
                return False
            if application.status == "DEPLOY_FAILED":
                print(application.message, file=sys.stderr)
                return True


def _interrupt_if(happens: Callable[[], bool]) -> None:
    if happens():
        os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    for event in (_parent_leaves, _start_fails):
        threading.Thread(target=_interrupt_if, args=(event,), daemon=True).start()
    config, metrics_port = sys.argv[1:]
    ray.init(
        "local",
        namespace="serve",
        runtime_env=privacy.RUNTIME_ENV,
        _metrics_export_port=int(metrics_port),
        _system_config=privacy.SYSTEM_CONFIG,
    )
    cli(["run", config])
