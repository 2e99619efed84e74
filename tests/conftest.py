import hypothesis
import pytest
import torch

from engines.embedded import Embedded, local_settings

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and the test_server files a server, so each of those stays in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("test_server" if "test_server" in item.path.stem else item.path.stem))


@pytest.fixture(scope="session")
def base():
    """whisper-base with the defaults, on the GPU if there is one."""
    with Embedded(local_settings({"model": "openai/whisper-base", "decoder.batch_size": 16})) as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def exact():
    """The same in fp32, which takes a CPU twice as long."""
    settings = {"model": "openai/whisper-base", "precision": "fp32", "decoder.batch_size": 16}
    with Embedded(local_settings(settings)) as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """The server that the test_server files share: whisper-tiny, and two models that are scaled to zero."""
    import seeded_paraformer
    from speech import KEY

    from benchmarks.parakeet import MODEL
    from deployments.launch import serving_settings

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


@pytest.fixture(scope="session")
def client(url):
    import openai
    from speech import KEY

    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
