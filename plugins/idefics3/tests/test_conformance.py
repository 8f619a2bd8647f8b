import pytest

from modelbay.testing import assert_conforms, example_names


@pytest.mark.parametrize("example", example_names("modelbay-idefics3"))
def test_conforms(example):
    assert_conforms("modelbay-idefics3", example)
