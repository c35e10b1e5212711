"""Guesses which items of a large spec break a limit, so that they can be checked before all the others.

The guess comes from a quick look at the text. It only decides what is checked first, so a wrong one costs only time.
"""

from __future__ import annotations

import contextlib
import graphlib
import heapq
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from opkiln.checking import faults
from opkiln.checking.functions import FUNCTIONS
from opkiln.ir.types import STORABLE
from opkiln.syntax import limits
from opkiln.syntax.tokens import ITEM_WORDS

# A smaller spec is checked whole in a second or two.
_WORTH_SCREENING = 32_000
_SUSPECTS = 3
# An item's risk is the largest share of any limit that it seems to use. Past this, a larger share says no more.
_CERTAIN = 2.0

_ITEM = re.compile(rf"^[ \t]*({'|'.join(ITEM_WORDS)})[ \t]+(\w+)", re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r'#.*|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?')
_TEST = re.compile(r"^[ \t]*(?:law|example)\b.*", re.MULTILINE)
_WORD = re.compile(r"\w+")
_CALL = re.compile(r"\b(\w+)\(")
_BRACKET = re.compile(r"[][(){}]")
_OPERATOR = re.compile(r"[-+*/%&|^~<>?]|\b(?:if|and|or|not)\b")
_TYPE_VARIABLES = re.compile(r"\s*op\s+\w+\s*<([^>]*)")


@dataclass(slots=True)
class _Item:
    keyword: str
    start: int
    end: int
    words: list[str]
    # What it expands, once for each use.
    uses: list[str]
    risk: float
    # With what it uses. Those of an item on or above a cycle stay as they are.
    size: float = float("inf")
    depth: float = float("inf")

    @property
    def rank(self) -> tuple[float, float]:
        """The riskiest item has the highest; of those that are certain, the one that is quickest to check."""
        risk = max(self.risk, self.size / faults.MAX_EXPRESSIONS, self.depth / faults.MAX_CALL_DEPTH)
        return min(risk, _CERTAIN), -self.size


def extracts(text: str) -> Iterator[str]:
    """Copies of a large spec that have only its imports, a few risky items and what those need, on their own lines."""
    if not _WORTH_SCREENING < len(text) <= limits.FILE_BYTES:
        return
    starts = list(_ITEM.finditer(text))
    ends = [*(start.start() for start in starts[1:]), len(text)]
    listed = [(start[2], _item(text, start, end)) for start, end in zip(starts, ends, strict=False)]
    items = {name: item for name, item in reversed(listed) if item.keyword != "import"}
    _expand(items)
    # Only an op expands what it calls, so ops get a turn of their own.
    for names in (items, [name for name, item in items.items() if item.keyword == "op"]):
        needed = _with_needs(heapq.nlargest(_SUSPECTS, names, key=lambda name: items[name].rank), items)
        kept, position = [], 0
        for name, item in listed:
            if name in needed or item.keyword == "import":
                kept += ["\n" * text.count("\n", position, item.start), text[item.start : item.end]]
                position = item.end
        yield "".join(kept)


def _with_needs(pending: list[str], items: Mapping[str, _Item]) -> set[str]:
    needed = set(pending)
    while pending:
        fresh = {word for word in items[pending.pop()].words if word in items} - needed
        pending += fresh
        needed |= fresh
    return needed


def _item(text: str, start: re.Match[str], end: int) -> _Item:
    keyword, written = start[1], text[start.start() : end]
    code = _COMMENT_OR_STRING.sub("", written)
    words = _WORD.findall(code)
    # A law may call its own op.
    body = _TEST.sub("", code[len(start[0]) :])
    uses = words[2:] if keyword == "type" else [name for name in _CALL.findall(body) if name not in FUNCTIONS]
    risk = _risk_as_written(written, code, words) if len(written) > limits.DEPTH else 0
    if variables := _TYPE_VARIABLES.match(code):
        risk = max(risk, len(STORABLE) ** min(variables[1].count(":"), 4) / faults.MAX_INSTANTIATIONS / 2)
    return _Item(keyword, start.start(), end, words, uses, risk)


def _risk_as_written(written: str, code: str, words: list[str]) -> float:
    strings = [each for each in _COMMENT_OR_STRING.findall(written) if each[0] == '"']
    brackets = accumulate(1 if each in "([{" else -1 for each in _BRACKET.findall(code))
    return max(
        max(map(len, strings), default=0) / limits.STRING_LENGTH,
        max(map(len, words)) / limits.NAME_LENGTH,
        len(words) / limits.ITEM_TOKENS * 2,
        max(brackets, default=0) / limits.DEPTH,
        len(_OPERATOR.findall(code)) / limits.DEPTH,
        words.count("let") / faults.MAX_CALL_DEPTH,
    )


def _expand(items: Mapping[str, _Item]) -> None:
    uses = {name: [each for each in item.uses if each in items] for name, item in items.items()}
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            used = [items[each] for each in uses[name]]
            items[name].size = min(len(items[name].words) + sum(each.size for each in used), 1e30)
            items[name].depth = 1 + max((each.depth for each in used), default=0)
        order.done(*ready)
