import pytest
from click.testing import CliRunner

from modelbay.cli import main


@pytest.fixture(scope="session")
def command():
    """Runs a command in this process. It must exit with `status`; returns all that it printed."""

    def run(*arguments, status=0, input=""):
        done = CliRunner().invoke(main, list(map(str, arguments)), input=input)
        assert done.exit_code == status, done.output
        assert "bug in modelbay" not in done.output
        return done.output

    return run


@pytest.fixture(scope="session")
def converted(command, tiny_llama, tmp_path_factory):
    """The tiny Llama in q4f16_1. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("converted")
    command("convert", tiny_llama, "-q", "q4f16_1", "-o", folder)
    return folder
