"""Spec text as a tree, so that a failing spec can be made smaller piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

# What may stand in for any piece of a kind. A kind that is not here is never replaced.
_SIMPLEST = {"float": "f32(1)", "integer": "i32(1)", "truth": "true", "tensor": "", "optional": ""}


@dataclass(frozen=True)
class Text:
    """`template` with a part in place of each `$`. Pieces of one `kind` have the same sort of value."""

    template: str
    parts: tuple[Text, ...] = ()
    kind: str = ""

    def __str__(self) -> str:
        first, *rest = self.template.split("$")
        return first + "".join(f"{part}{between}" for part, between in zip(self.parts, rest, strict=True))

    def _below(self) -> Iterator[Text]:
        for part in self.parts:
            yield part
            yield from part._below()

    def smaller(self) -> Iterator[Text]:
        """This text with one piece simplified, boldest first. Some of these are no valid spec."""
        if self.kind in _SIMPLEST and self.template != _SIMPLEST[self.kind]:
            yield Text(_SIMPLEST[self.kind], kind=self.kind)
            yield from (piece for piece in self._below() if piece.kind == self.kind != "optional")
        for place, part in enumerate(self.parts):
            for simpler in part.smaller():
                yield replace(self, parts=(*self.parts[:place], simpler, *self.parts[place + 1 :]))


def joined(parts: list[Text]) -> Text:
    return Text("$" * len(parts), tuple(parts))


def optional(template: str, *parts: Text) -> Text:
    """A piece that shrinking tries to leave out."""
    return Text(template, parts, "optional")


def shrink(text: Text, fails: Callable[[str], bool]) -> Text:
    """A text that still fails, and that no single simplification keeps failing."""
    tried = {str(text)}
    while True:
        for candidate in text.smaller():
            if (spelled := str(candidate)) not in tried:
                tried.add(spelled)
                if fails(spelled):
                    text = candidate
                    break
        else:
            return text
