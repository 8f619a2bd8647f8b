import pytest


@pytest.fixture(scope="session")
def converted(command, tiny_llama, tmp_path_factory):
    """The tiny Llama in q4f16_1. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("converted")
    command("convert", tiny_llama, "-q", "q4f16_1", "-o", folder)
    return folder
