"""Prints scheduled ops as the files of a package."""

from opkiln.emit.package import Generator, Part, generate

__all__ = ["Generator", "Part", "generate"]
