"""The tile language: what it means, and what it says of a template that is wrong."""

import pytest

from opkiln.targets.text import environment
from opkiln.tile import build, nodes
from opkiln.tile.build import TileError
from opkiln.tile.library import Library
from opkiln.tile.reading import Module
from opkiln.tile.rules import RULES

LIBRARY = Library(environment(None), {"GPU": 1}, to_fold=False)


def read(text, name="f"):
    return Module("mine", text, LIBRARY.shared, {"GPU": 1}, False).function(name)


def test_every_shared_definition_is_well_typed():
    names = [name for module in LIBRARY.modules for name in module.names]
    assert {f"across_team_{rule}" for rule in RULES} <= set(names)
    assert all(LIBRARY.shared[name] is not None for name in names)


def test_a_fixed_option_decides_its_branches():
    body = read("def f() -> i32:\n    if GPU:\n        return 1\n    return 2").body
    assert body == (nodes.Return(build.integer(1)),)


def test_what_follows_a_return_is_its_other_arm():
    (choice,) = read("def f(n: ix) -> ix:\n    if n < 0:\n        return 0\n    return n").body
    assert [type(each) for each in (*choice.then, *choice.otherwise)] == [nodes.Return, nodes.Return]


def test_a_scalar_spreads_over_lanes_and_comments_stay():
    comment, result = read("def f(v: lanes(ix), n: i32) -> lanes(ix):\n    # Why.\n    return v + n").body
    assert comment == nodes.Comment("Why.")
    assert result.value.operands[1].operation == "splat"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = n + w", "ix is needed, not u32"),
        ("n = 3", "the parameter n is not inout"),
        ("data[0] = 1", "a source cannot be written"),
        ("x = p.nothing", "Point has no member nothing"),
        ("x = unknown", "unknown is not defined"),
        ("x = data[lane_numbers()]", "a subscript cannot be"),
        ("x = affine_at(p)", "affine_at takes 2 operands, not 1"),
        ("del n", "no such statement"),
    ],
)
def test_a_fault_is_named_with_its_line(body, message):
    with pytest.raises(TileError, match=f"the template mine: .*{message}.*, in: ") as caught:
        read(f"def f(n: ix, w: u32, p: Point, data: source(f32)):\n    {body}")
    assert str(caught.value).endswith(body)


def test_a_function_must_always_return():
    with pytest.raises(TileError, match="does not always return"):
        read("def f(n: ix) -> ix:\n    if n < 0:\n        return 0")


def test_a_shared_name_cannot_be_defined_again():
    with pytest.raises(TileError, match="mine defines Point again"):
        read("class Point:\n    x: i32")
