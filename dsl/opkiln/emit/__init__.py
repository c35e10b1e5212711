"""Prints scheduled ops as the files of a package."""

from opkiln.emit.package import generate

__all__ = ["generate"]
