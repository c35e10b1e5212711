"""From a spec's bytes to its syntax tree: reading, tokens, layout, then the LALR grammar."""

from opkiln.syntax import tree
from opkiln.syntax.parser import parse
from opkiln.syntax.reading import read_source

__all__ = ["parse", "read_source", "tree"]
