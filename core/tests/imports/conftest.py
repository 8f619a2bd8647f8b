import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main


@pytest.fixture
def scores():
    def of(model, quantization=None):
        with modelbay.Engine(model, quantization=quantization) as engine:
            return tiny.prompt_logprobs(engine, tiny.random_ids(40))

    return of


@pytest.fixture
def command():
    """Runs a command that must succeed, without the cost of a process."""

    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run
