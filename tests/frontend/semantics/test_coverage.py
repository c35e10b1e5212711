import pytest

from opkiln_runtime.errors import ArgumentError
from tests.frontend.semantics.specs import codes, f32, result


def spec(shape, body):
    return f"op f(x: f32[N], flag: bool = true) -> (y: f32[{shape}]) {{\n{body}\n}}"


@pytest.mark.parametrize(
    ("shape", "body", "expected"),
    [
        ("2 * N", "for n in N { y[n] = x[n] }\n for n in N..2 * N { y[n] = 0 }", [1, 2, 3, 0, 0, 0]),
        ("2 * N", "for n in N {\n y[N + n] = x[n]\n y[n] = 0\n }", [0, 0, 0, 1, 2, 3]),
        ("N + 1", "y[0] = 9\n for n in N { y[n + 1] = x[n] }", [9, 1, 2, 3]),
        ("N, 2", "for n in N {\n y[n, 0] = x[n]\n y[n, 1] = -x[n]\n }", [[1, -1], [2, -2], [3, -3]]),
        ("N", "if flag { y = x } else { y = 0 }", [1, 2, 3]),
        ("N", "if flag and N > 3 { y = x } else if N > 9 or flag { y = -x } else { y = 0 }", [-1, -2, -3]),
        ("N", "if flag { y = x }\n if not flag { y = 0 }", [1, 2, 3]),
        ("N", "if flag { y = x } else { y = 0 }\n if flag { if not flag { y = y } }", [1, 2, 3]),
        ("N", "repeat t in N { y[t] = x[t] + (y[t - 1] ?? 0) }", [1, 3, 6]),
        ("N", "repeat t in N { y[N - 1 - t] = x[t] + (y[N - t] ?? 0) }", [6, 3, 1]),
        ("N", "repeat t in N { if t == 0 { y[t] = 5 } else { y[t] = y[t - 1] * 2 } }", [5, 10, 20]),
        ("N", "repeat t in N { y[N - 1 - t if flag else t] = x[t] }", [3, 2, 1]),
        ("N", "repeat t in N { y[N - 1 - t if flag else t] = x[t] + (y[N - t if flag else t - 1] ?? 0) }", [6, 3, 1]),
        ("N", "repeat t in N { if flag { y[N - 1 - t] = x[t] } else { y[t] = x[t] } }", [3, 2, 1]),
        ("N", 'require N > 0, "empty"\n y[0] = 1\n repeat t in 1..N { y[t] = sum(y[k] for k in t) }', [1, 1, 2]),
        ("2 * N", "repeat t in 2 { for n in N { y[t * N + n] = x[n] + t } }", [1, 2, 3, 2, 3, 4]),
        ("2, 2", "repeat i in 2 { repeat j in 2 { y[i, j] = 2 * i + j } }", [[0, 1], [2, 3]]),
        ("N", 'require N > 0, "empty"\n repeat t in N { y = x * t }', [2, 4, 6]),
        ("N", "for n in N { if x[n] > 1 { y[n] = 1 } else { y[n] = 0 } }", [0, 1, 1]),
        ("N", "y = x\n let first = y[0] ?? 0\n y = 2 * y\n y = y + first", [3, 5, 7]),
        ("N", "y = x\n let before = y\n y = 0\n y = before", [1, 2, 3]),
        ("N", "temp t: f32[N]\n t = 2 * x\n y = x\n y, t = t, y\n y = y - t", [1, 2, 3]),
    ],
)
def test_stores_that_cover_the_output(shape, body, expected):
    assert result(spec(shape, body), x=f32([1, 2, 3]), flag=True) == expected


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("N", "for n in 1..N { y[n] = 0 }"),
        ("2 * N + 1", "for n in N { y[n] = 0 }\n for n in N { y[N + 1 + n] = 0 }"),
        ("N, 3", "for n in N {\n y[n, 0] = 0\n y[n, 2] = 0\n }"),
        ("2, 2", "y[0, 0] = 0\n y[1, 1] = 0"),
        ("N", "if flag and N > 3 { y = x } else if flag { y = 0 }"),
        ("N", "if flag and N > 3 { y = x }\n if not flag { y = 0 }"),
        ("N", "if flag or N > 3 { y = x }\n if not flag and N > 9 { y = 0 }"),
        ("2 * N", "repeat t in N { y[2 * t] = 0 }"),
        ("N, N", "repeat t in N { y[t, t] = 0 }"),
        ("N", "repeat t in N { if t > 0 { y[t] = 0 } }"),
        ("3", "repeat t in N { y = 0 }"),
    ],
)
def test_stores_that_leave_a_gap(shape, body):
    assert codes(spec(shape, body)) == ["E052"]


@pytest.mark.parametrize(
    "body",
    [
        "y = y + x",
        "temp t: f32[N]\n if flag { t = x }\n y = t",
        "temp t: f32[N]\n for n in 1..N { t[n] = 0 }\n y = t",
        "repeat t in N { y[t] = y[t] + 1 }",
        "repeat t in N { y[t] = sum(y[k] for k in t + 1) }",
        "temp h: f32[N]\n y = 0\n repeat t in N {\n y = h\n h = x\n }",
    ],
)
def test_reads_before_the_write(body):
    assert codes(spec("N", body)) == ["E053"]


@pytest.mark.parametrize("store", ["y[at] = 1", "for i in 2 { y[i + at - 1] = 1 }", "repeat t in at + 1 { y[t] = 1 }"])
def test_the_host_refuses_a_store_outside_its_tensor(store):
    text = f"op f(x: f32[N], at: int) -> (y: f32[N]) {{\n y = x\n {store}\n}}"
    assert result(text, x=f32([0, 0, 0]), at=2)[2] == 1
    with pytest.raises(ArgumentError, match="would be outside y"):
        result(text, x=f32([0, 0, 0]), at=3)


def else_ifs(count, last):
    arms = " else ".join(f"if k == {n} {{ y = x + {n} }}" for n in range(count))
    return f"op f(x: f32[N], k: int) -> (y: f32[N]) {{\n{arms}{last}\n}}"


def test_a_long_chain_of_else_ifs_writes_everything_only_with_its_last_else():
    assert result(else_ifs(30, " else { y = x }"), x=f32([1]), k=29) == [30]
    assert codes(else_ifs(30, "")) == ["E052"]
