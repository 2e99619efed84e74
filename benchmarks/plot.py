"""Draws latency against throughput."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rayscribe.load import Load


def draw(path: Path, rates: Sequence[float], loads: Sequence[Load], peak: float) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for percent in (99, 50):
        axes.plot(rates, [load.percentile(percent) for load in loads], "o-", label=f"p{percent}")
    axes.axvline(peak, color="gray", linestyle=":", label="peak throughput")
    axes.set(xlabel="30 s windows a second, at random times", ylabel="latency (ms)", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
