"""The names of a model's deployments."""

from engines.lineup import DEFAULT_MODEL

STAGES = ("Features", "Encoder", "Decoder")


def deployment_name(stage: str, model: str) -> str:
    return stage if model == DEFAULT_MODEL else f"{stage}-{model}"
