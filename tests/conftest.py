from pathlib import Path

import hypothesis
import pytest

from engines.embedded import Embedded, local_settings

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each file or folder in this one stays in one process, where its tests run in turn and share fixtures."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(Path(__file__).parent).parts[0]))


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
