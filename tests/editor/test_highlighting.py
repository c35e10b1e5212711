import json
import re

import pytest
from pygments.token import Comment, Error, Keyword, Number, String

from opkiln.editor.highlighting import OpkilnLexer
from opkiln.frontend.syntax import parse, tree
from opkiln.frontend.syntax.tokens import tokenize
from tests.frontend.syntax.specs import EVERY_FORM, ROOT

EXTENSION = ROOT / "editors" / "vscode"
TEXT = EVERY_FORM.replace("v * by", "(v * by)") + "fn g(dim, type, in) = (dim * law[in], type if const else temp)\n"


def by_pygments(text):
    kinds = {}
    for start, kind, value in OpkilnLexer().get_tokens_unprocessed(text):
        assert kind is not Error, value
        if kind in Keyword and kind not in Keyword.Type and kind not in Keyword.Constant:
            kinds[start, value] = "keyword"
        for family, name in ((Comment, "COMMENT"), (Number, "NUMBER"), (String, "STRING")):
            if kind in family:
                kinds[start, value] = name
    return kinds


def by_textmate(text):
    """Applies the grammar as an editor does: the earliest match wins, and then the first rule."""
    [entry] = json.loads((EXTENSION / "package.json").read_text())["contributes"]["grammars"]
    grammar = json.loads((EXTENSION / entry["path"]).read_text())
    assert grammar["scopeName"] == entry["scopeName"]
    scopes = {"comment": "COMMENT", "constant.numeric": "NUMBER", "string": "STRING"}
    scopes |= {"keyword.control": "keyword", "keyword.other": "keyword"}
    rules = [(re.compile(rule["match"], re.MULTILINE), rule) for rule in grammar["patterns"]]
    kinds = {}
    position = 0
    while position < len(text):
        found, rule = next(((m, rule) for regex, rule in rules if (m := regex.match(text, position))), (None, {}))
        assert found or text[position].isspace()
        for group, capture in rule.get("captures", {"0": rule} if found else {}).items():
            for scope, kind in scopes.items():
                if capture["name"].startswith(scope):
                    kinds[found.start(int(group)), found[int(group)]] = kind
        position = found.end() if found else position + 1
    return kinds


@pytest.mark.parametrize("highlight", [by_pygments, by_textmate])
def test_highlighting_agrees_with_the_parser(highlight):
    file = parse(TEXT)
    assert not file.diagnostics
    names = {node.span for item in file.items for node in tree.walk(item) if isinstance(node, tree.Name)}
    expected = {}
    for token in tokenize(file.source):
        if token.kind in ("COMMENT", "NUMBER", "STRING"):
            expected[token.span.start, token.text] = token.kind
        elif token.text.isidentifier() and token.span not in names:
            expected[token.span.start, token.text] = "keyword"
    assert highlight(TEXT) == expected
