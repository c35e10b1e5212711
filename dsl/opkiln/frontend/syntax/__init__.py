"""From a spec's bytes to its syntax tree: reading, tokens, layout, then the LALR grammar."""

from opkiln.frontend.syntax import tree
from opkiln.frontend.syntax.parser import parse
from opkiln.frontend.syntax.reading import read_source

__all__ = ["parse", "read_source", "tree"]
