import openai
import pytest
import seeded_paraformer
import torch
from speech import KEY

from benchmarks.parakeet import MODEL
from deployments.launch import serving_settings


@pytest.fixture(scope="package")
def url(tmp_path_factory):
    """Serves whisper-tiny, and two models that are scaled to zero."""
    asleep = {stage: {"min_replicas": 0} for stage in ("features", "encoder", "decoder")}
    paraformer = str(seeded_paraformer.save(tmp_path_factory.mktemp("paraformer")))
    settings = {
        "model": "openai/whisper-tiny",
        "precision": "auto" if torch.cuda.is_available() else "int8",
        "limits": {"upload_mb": 50, "audio_hours": 1, "windows_per_request": 4},
        "models": {"parakeet": {"model": MODEL, **asleep}, "paraformer": {"model": paraformer, **asleep}},
    }
    with serving_settings(settings, None, {"RAYSCRIBE_API_KEY": KEY}) as server:
        yield server.url


@pytest.fixture(scope="package")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
