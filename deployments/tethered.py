"""The `serve` command, which shuts down cleanly when its standard input closes, and so with its parent."""

import os
import signal
import threading

from ray.serve.scripts import cli


def _interrupt_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
    cli()
