"""Finds what a name means: a local, an item of this file or an imported one, or a built-in."""

from __future__ import annotations

import math
from collections.abc import Collection

from opkiln.diagnostics import Span
from opkiln.frontend.semantics.context import Context, Meaning
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, did_you_mean
from opkiln.frontend.semantics.values import POISON, Binding, Definition, Loose, Namespace, Value
from opkiln.frontend.syntax import tree
from opkiln.ir.expressions import FALSE, TRUE
from opkiln.ir.types import BY_NAME, INT, fixed

CONSTANTS: dict[str, Value] = {
    "true": TRUE,
    "false": FALSE,
    "inf": Loose.of(math.inf),
    "nan": Loose.of(math.nan),
    "pi": Loose.of(math.pi),
    "int": INT,
    **{name: fixed(scalar) for name, scalar in BY_NAME.items()},
}


def resolved(binding: Binding, name: str) -> Value:
    if binding.value is None:
        resolve, binding.resolve = binding.resolve, None
        if resolve is None:
            raise Mistake(Code.CYCLE, f"{name} is defined in terms of itself")
        try:
            resolve()
        finally:
            binding.value = POISON if binding.value is None else binding.value
    return binding.value


def lookup(cx: Context, name: tree.Name, also: Collection[str] = ()) -> Value:
    """The value of a name. `also` has other names that would have been right here."""
    if binding := cx.scope.find(name.text):
        cx.note(name, Meaning(binding.span, binding.description))
        return resolved(binding, name.text)
    item = cx.namespace.find(name.text)
    if name.text in CONSTANTS and not (isinstance(item, Definition) and isinstance(item.node, tree.TypeDef)):
        cx.note(name, Meaning(None, f"built-in {name.text}"))
        return CONSTANTS[name.text]
    if item is not None:
        return noted(cx, name, item)
    if name.text in cx.namespace.imports:
        return cx.namespace.imports[name.text]
    raise unknown(cx, name, [*cx.scope.names(), *cx.namespace.names(), *CONSTANTS, *also])


def is_defined(cx: Context, name: str) -> bool:
    return bool(cx.scope.find(name) or cx.namespace.find(name)) or name in CONSTANTS


def unknown(cx: Context, name: tree.Name, known: Collection[str]) -> Exception:
    if cx.namespace.incomplete:
        return Cascade()
    return Mistake(Code.UNKNOWN_NAME, f"{name.text} is not defined", did_you_mean(name.text, known), name.span)


def member(cx: Context, module: Namespace, name: tree.Name) -> Value:
    if name.text not in module.own:
        hint = did_you_mean(name.text, module.own)
        raise Mistake(Code.UNKNOWN_NAME, f"{module.name} does not define {name.text}", hint, name.span)
    return noted(cx, name, module.own[name.text])


def noted(cx: Context, name: tree.Name, item: Value) -> Value:
    if isinstance(item, Definition) and not cx.calls:
        cx.note(name, meaning(item))
    return item


def meaning(definition: Definition) -> Meaning:
    node = definition.node
    match node:
        case tree.TypeDef():
            heading = f"type {definition.name} = {one_line(node.type.span)}"
        case tree.FnDef():
            heading = f"fn {definition.name}({_listed(node.parameters)})"
        case tree.OpDef():
            heading = f"op {signature(node)}"
        case tree.GradDef():
            heading = f"op {definition.name} = {one_line(node.value.span)}"
    return Meaning(node.name.span, heading, node.doc)


def signature(node: tree.OpDef) -> str:
    variables = f"<{_listed(node.type_variables)}>" if node.type_variables else ""
    return f"{node.name.text}{variables}({_listed(node.parameters)}) -> ({_listed(node.outputs)})"


def _listed(nodes: tuple[tree.Node, ...]) -> str:
    return ", ".join(one_line(node.span) for node in nodes)


def one_line(span: Span) -> str:
    """A piece of a spec without its line breaks and comments."""
    text = span.text
    if "\n" not in text:
        return text
    lines = (line if '"' in line else line.partition("#")[0] for line in text.split("\n"))
    return " ".join(" ".join(lines).split()).replace("( ", "(").replace("[ ", "[")
