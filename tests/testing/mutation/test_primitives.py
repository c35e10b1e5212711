"""Faults in the text of primitives."""

from opkiln.testing.mutation.mutants import Switches
from opkiln.testing.mutation.primitives import planted

TEXT = """INLINE int4 odd_i32_v(int4 v, int *at) {
    union { int4 all; int lane[4]; } made; // v < 3
    for (int n = 0; n < 4; n++) made.lane[n] = (int)0;
    return at[2] + add_sat(v, v);
}"""


def mutants(text):
    switches = Switches(None)
    assert planted(text, switches) == text
    return switches.met


def test_each_fault_changes_one_place_and_no_declaration_or_comment():
    changed = [set(planted(TEXT, Switches(each)).split("\n")) - set(TEXT.split("\n")) for each in mutants(TEXT)]
    assert sorted(line.strip() for (line,) in changed) == [
        "for (int n = 0; n < 4; n++) made.lane[(n) + 1] = (int)0;",
        "for (int n = 0; n < 4; n++) made.lane[n] = (int)1;",
        "for (int n = 0; n <= 4; n++) made.lane[n] = (int)0;",
        "for (int n = 0; n >= 4; n++) made.lane[n] = (int)0;",
        "return at[(2) + 1] + add_sat(v, v);",
        "return at[2] + (v + v);",
    ]


def test_a_fault_is_the_same_for_every_type_and_width():
    assert mutants(TEXT.replace("int", "long").replace("i32", "i64").replace("4;", "16;")) == mutants(TEXT)
    assert mutants(TEXT.replace("odd", "even")).isdisjoint(mutants(TEXT))
