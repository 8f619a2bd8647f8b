"""The rules that undo another converter's changes."""

import formats
import numpy as np
import pytest
from formats import Q4_K, Q5_1

import modelbay
from modelbay.checkpoint.mapping import apply_rules
from modelbay.plugin import Logarithm, Reorder, Reshape, Shift, Split, Transpose


def coded(format):
    return formats.tensor(formats.stored((12, 512), format))


def from_codes(tensor, start, stop):
    values, order = tensor.coding.read(start, stop).values(), tensor.coding.order
    return values if order is None else values[:, np.argsort(order)]


def test_rows_keep_their_codes_in_a_new_order():
    tensor, order = coded(Q4_K), np.random.default_rng(0).permutation(12)
    moved = apply_rules({"a.weight": tensor}, [Reorder("a", order.tolist())])["a.weight"]
    np.testing.assert_array_equal(moved.whole(), tensor.whole()[order])
    np.testing.assert_allclose(from_codes(moved, 2, 7), moved.read(2, 7), atol=1e-6)


@pytest.mark.parametrize(("format", "gathers"), [(Q5_1, False), (Q4_K, True)])
def test_columns_move_with_their_scales_or_the_input_is_gathered(format, gathers):
    tensor, order = coded(format), np.arange(512).reshape(4, 128)[[1, 3, 0, 2]].ravel()
    moved = apply_rules({"a": tensor}, [Reorder("a", order.tolist(), columns=True)])["a"]
    np.testing.assert_array_equal(moved.whole(), tensor.whole()[:, order])
    np.testing.assert_allclose(from_codes(moved, 0, 12), moved.whole(), atol=1e-6)
    assert (moved.coding.order is not None) == gathers


def test_split_names_its_parts():
    tensor = coded(Q4_K)
    parts = apply_rules({"x.ab.weight": tensor}, [Split("x.ab", ("a", "b"), (5, 7))])
    assert list(parts) == ["x.a.weight", "x.b.weight"]
    np.testing.assert_allclose(from_codes(parts["x.b.weight"], 0, 7), tensor.read(5, 12), atol=1e-6)


def test_values_are_computed():
    tensor = coded(Q5_1)
    changed = apply_rules({"a": tensor}, [Shift("a", -9), Logarithm("a")])["a"]
    np.testing.assert_allclose(changed.whole(), np.log(9 - tensor.whole()), rtol=1e-6)
    assert changed.coding is None


@pytest.mark.parametrize("rule", [Split("a", "bc", (5, 6)), Reorder("a", range(11))])
def test_another_size_is_refused(rule):
    with pytest.raises(modelbay.CheckpointError, match="implies 11 rows"):
        apply_rules({"a": coded(Q5_1)}, [rule])


def test_an_order_can_repeat_for_each_expert():
    tensor = coded(Q4_K)
    moved = apply_rules({"a": tensor}, [Reorder("a", [0, 2, 1, 3], repeats=3)])["a"]
    expected = tensor.whole().reshape(3, 2, 2, -1).swapaxes(1, 2).reshape(12, -1)
    np.testing.assert_allclose(from_codes(moved, 3, 11), expected[3:11], atol=1e-6)


def test_each_matrix_of_a_stack_is_transposed_by_itself():
    tensor = coded(Q4_K)
    expected = tensor.whole().reshape(3, 4, 512).swapaxes(1, 2).reshape(-1, 4)
    for rules in ([Transpose("a", matrices=3)], [Reshape("a", (3, 4, 512)), Transpose("a")]):
        turned = apply_rules({"a": tensor}, rules)["a"]
        np.testing.assert_array_equal(turned.read(500, 1100), expected[500:1100])
