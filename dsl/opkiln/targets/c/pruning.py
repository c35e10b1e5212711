"""Leaves out of a C host the helpers that nothing in it calls, and the comments of the others."""

from __future__ import annotations

import re

_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
# A comment on lines of its own, other than a part's title.
_REMARK = re.compile(r"^ */\* (?!----)(?:(?!\*/).)*\*/\n", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"\b(?:ok|OK|plan)_\w+")
_FUNCTION = re.compile(r"(?:static|OK_HELPER|OK_ESCAPES) [^(={]*?(\w+)(?:\(| = )")


def pruned(shared: str, users: str) -> str:
    """`shared` has a blank line before each definition. Only those with names of the host's own can go."""
    paragraphs = re.split(r"\n\n(?=\S)", shared)
    codes = [_COMMENT_OR_STRING.sub("", each).strip() for each in paragraphs]
    defined = [_defined_by(code) for code in codes]
    owners = {name: number for number, names in enumerate(defined) for name in names}
    kept = {number for number, names in enumerate(defined) if not names}
    pending = [users, *(codes[number] for number in kept)]
    while pending:
        found = {owners[name] for name in _NAME.findall(pending.pop()) if name in owners} - kept
        kept |= found
        pending += [codes[number] for number in found]
    return _REMARK.sub("", "\n\n".join(paragraphs[number] for number in sorted(kept)))


def _defined_by(code: str) -> list[str]:
    if found := _FUNCTION.match(code):
        return [found[1]]
    if code.startswith("#define"):
        return re.findall(r"#define (\w+)", code)
    if code.startswith(("enum", "typedef enum")):
        return re.findall(r"[{,}]\s*(\w+)", code)
    return re.findall(r"\n\} (ok_\w+);$", code) if code.startswith("typedef struct {") else []
