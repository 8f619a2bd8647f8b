import pytest

from modelbay.testing import assert_conforms, example_names


@pytest.mark.parametrize("example", example_names("modelbay-modernbert"))
def test_conforms(example):
    assert_conforms("modelbay-modernbert", example)
