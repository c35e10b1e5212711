"""Specs for tests of the front end: the repository's own, and a Hypothesis strategy that damages specs."""

import re
from pathlib import Path

from hypothesis import strategies as st

from opkiln.frontend.syntax import parse, tree

ROOT = Path(__file__).parents[3]
PATHS = sorted([*ROOT.glob("dsl/ops/*.op"), *ROOT.glob("examples/**/*.op")])

# Every form that the grammar has, formatted.
EVERY_FORM = """\
# A heading, which documents nothing.

import elementwise

type Mode = "a" | "b"

op backward = grad(every, wrt = (x, w))

fn twice(v, by: int = 2) = v * by

fn split(v) {
    require v >= 0
    let high, low = v >> 8, v & 0xFF
    return high, low
}

# First line.
#
#     indented
op every<T: float | quantized, U: number = wide(T)>(
    x: T[*A, N @ -axis, *B],  # the input
    gamma: T[N]?,
    const size: int[*] in 1.. = (1,),
    low: f32 in ..1e-3 = -.5,
    axis: int in -2..N - 1 = 1,
) -> (y: U[*A, N, *B], z: T[]) {
    dim *P = [A[d] ** 2 for d in rank(A) if d != 1]
    dim M = size(P[1:-1]) + size(P[::2]) + size((1, *P[:2]))
    temp t: wide(T)[N, (M, 2)]
    y.scale = 1 / 256
    if T is float | quantized and not present(gamma) {
        y, z = pair(x, dtype = U)
    } else if T is not u8 {
        for *a in A { code(y[*a]) = ~1 | 2 ^ 3 << 4 }
    } else {}
    repeat s in 0..N + 1 by 2 while z[] < 3 {
        z[] = fold(
            # Inside brackets, lines may break anywhere.
            acc + (x[*(a - 1), k] ?? -1) % 2 // 3
            for *a in A, k in N
            if 0 <= k < N or false
            with acc = 0
        )
    }

    law "a \\"name\\"" if N > 0: y ~= (x if true else +x)
    example (x = [[1.0, -2.0], []]) -> (y = u8([1]))
    example () fails "x"
}
"""

_PIECE = re.compile(r'#.*|"[^"\n]*"|\d+\.\d+|\w+|\*\*|//|\?\?|->|\.\.|[<>=!~]=|\s+|.')
_ODD = ["", "\n", "0", "-1", "1e300", "18446744073709551615", "()", "[]", '""', "\t", "\r", "\0", "“", "−", "é", "\\"]


@st.composite
def damaged(draw, texts):
    """One of `texts` with a few tokens replaced, inserted or removed."""
    pieces = _PIECE.findall(draw(st.sampled_from(texts)))
    vocabulary = st.sampled_from(sorted({*pieces, *_PIECE.findall(EVERY_FORM), *_ODD}))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(pieces)))
        pieces[start : start + draw(st.integers(0, 2))] = draw(st.lists(vocabulary, max_size=2))
    return "".join(pieces)


@st.composite
def respaced(draw, texts):
    """One of `texts` with the same meaning, but other spaces, blank lines and comments."""
    random = draw(st.randoms(use_true_random=True))
    result = []
    depth = 0
    for piece in _PIECE.findall(draw(st.sampled_from(texts))):
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if piece.isspace():
            piece += random.choice(["", " ", "\t", "   "])
        elif piece in ("(", "[", ",", ":", "=") and random.random() < 0.3:
            piece += random.choice([" ", "\n", "\n\n\n  ", "# note (\n"] if depth else [" "])
        result.append(piece)
    return "".join(result)


def _parts(text, kind):
    return [node.span for item in parse(text).items for node in tree.walk(item) if isinstance(node, kind)]


def transplanted(texts):
    """One of `texts` with a part from elsewhere: mostly sound syntax, with unsound meaning."""
    kinds = (tree.Expr, tree.Expr, tree.Name, tree.Type, tree.Statement)
    parts = {(text, kind): _parts(text, kind) for text in (*texts, EVERY_FORM) for kind in kinds}

    @st.composite
    def transplant(draw):
        text, kind = draw(st.sampled_from(texts)), draw(st.sampled_from(kinds))
        place = draw(st.sampled_from(parts[text, kind]))
        donors = [span.text for span in parts[draw(st.sampled_from([text, text, EVERY_FORM])), kind]]
        return text[: place.start] + draw(st.sampled_from(donors) | st.sampled_from(_ODD[:9])) + text[place.end :]

    return transplant()
