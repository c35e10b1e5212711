"""Prints and reads a package's manifest. `opkiln_runtime/abi.py` says what it holds."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opkiln.targets.wrapping import cut, wrap_python
from opkiln_runtime.abi import FORMAT

_LONGEST_TEXT = 108


def manifest(target: str, ops: Mapping[str, Mapping[str, Any]]) -> str:
    """Each op's `stages` have their kernels in full. Each kind stands once, as does each guard or long list."""
    tables: dict[str, dict[str, object]] = {"ops": {}, "kernels": {}, "guards": {}, "knobs": {}, "choices": {}}

    def keyed(table: str, stem: str, value: object) -> str:
        # Values are compared as text, since one from the cache has lists where a new one has tuples.
        text = json.dumps(value)
        key = f"{stem}.{zlib.crc32(text.encode()) & 0xFFFF:04x}"
        while json.dumps(tables[table].setdefault(key, value)) != text:
            key += "+"
        return key

    def kind(kernel: Mapping[str, Any]) -> str:
        facts = {"schedule": kernel["schedule"], "guard": keyed("guards", kernel["schedule"], kernel["guard"])}
        forms = {form: keyed("knobs", form, each) for form, each in kernel["knobs"].items()}
        return keyed("kernels", kernel["suffix"], facts | {"knobs": forms})

    for name, op in ops.items():
        options = {
            option: keyed("choices", option[:16], each) if isinstance(each, list) and len(each) > 2 else each
            for option, each in op["options"].items()
        }
        stages = {stage: list(map(kind, each)) for stage, each in op["stages"].items()}
        tables["ops"][name] = {**op, "options": options, "stages": stages}
    parts = [f'"format": {FORMAT}', f'"target": "{target}"']
    for name, table in tables.items():
        lines = ",".join(f"\n    {json.dumps(key)}: {_text(value)}" for key, value in sorted(table.items()))
        parts.append(f'"{name}": {{{lines}\n  }}')
    return wrap_python("{\n  " + ",\n  ".join(parts) + "\n}\n")


def _text(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)}: {_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    plain = json.dumps(value)
    return plain if len(plain) <= _LONGEST_TEXT else '["' + '", "'.join(cut(plain[1:-1], _LONGEST_TEXT)) + '"]'


@lru_cache(maxsize=4)
def read(text: str) -> Mapping[str, Any]:
    """A manifest of any format, with each op's `kernels` listed in full, as format 1 has them."""
    content: dict[str, Any] = json.loads(text)
    if content["format"] > 1:
        for op in content["ops"].values():
            op["kernels"] = _listed(op.pop("stages"), content)
            op["options"] = {name: content["choices"].get(str(each), each) for name, each in op["options"].items()}
    return content


def _listed(stages: Mapping[str, Sequence[str]], content: Mapping[str, Any]) -> list[object]:
    kinds, guards = content["kernels"], content["guards"]
    return [
        {
            "name": f"{stage}_{key.partition('.')[0]}" + f"_{form}" * (form != "any"),
            "stage": number,
            "schedule": kinds[key]["schedule"],
            "form": form,
            "guard": "".join(guards[kinds[key]["guard"]]),
            "knobs": content["knobs"][knobs],
        }
        for number, (stage, keys) in enumerate(stages.items(), start=1)
        for key in keys
        for form, knobs in kinds[key]["knobs"].items()
    ]
