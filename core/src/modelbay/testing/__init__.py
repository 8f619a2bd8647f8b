"""The conformance kit: what `modelbay plugin check` does, for a plugin's own tests.

    @pytest.mark.parametrize("example", example_names("modelbay-acme"))
    def test_conforms(example):
        assert_conforms("modelbay-acme", example)

A plugin is given by the name of its distribution, or by the folder that holds its `pyproject.toml`.
"""

from modelbay.testing.helpers import assert_conforms, example_names, write_example

__all__ = ["assert_conforms", "example_names", "write_example"]
