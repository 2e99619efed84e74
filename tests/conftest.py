import hypothesis
import pytest

from engines.embedded import Embedded, local_settings

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def base():
    """whisper-base in fp32, on the GPU if there is one."""
    settings = {"model": "openai/whisper-base", "precision": "fp32", "decoder.batch_size": 16}
    with Embedded(local_settings(settings)) as pipeline:
        yield pipeline
