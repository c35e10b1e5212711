"""From a file's bytes to text, however an editor saved it."""

from __future__ import annotations

import codecs
import re
import stat
from pathlib import Path

from opkiln.diagnostics import Diagnostic, Source, Span, SpecError
from opkiln.frontend.syntax import limits

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SAVE_AS_UTF8 = "a spec is plain text: save it as UTF-8"


def is_spec(path: Path) -> bool:
    return path.suffix.lower() == ".op" and path.is_file()


def specs_in(folder: Path) -> list[Path]:
    # Editors leave hidden files such as `.#softmax.op` beside the one that is open.
    return sorted(path for path in folder.glob("*.[oO][pP]") if path.is_file() and not path.name.startswith("."))


def spec_named(name: str, folder: Path) -> Path | None:
    return next(filter(is_spec, (folder / (name + suffix) for suffix in (".op", ".OP", ".Op", ".oP"))), None)


def read_source(path: Path) -> str:
    """A spec file's text. Raises `SpecError` if it cannot be read, is too large, or is not text."""
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    try:
        # Opening a pipe could block for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise _about_file("E001", "cannot read this spec: it is not a regular file", str(path))
        with path.open("rb") as file:
            return file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise _about_file("E001", f"cannot read this spec: {error.strerror}", str(path)) from None


def decode(data: bytes, path: str) -> str:
    """The text, with any byte order mark and line ends left as they are."""
    _check_size(len(data), path)
    encoding = encoding_of(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        offset = len(_normalise(data[: error.start].decode(encoding)))
        source = Source(path, _normalise(data.decode(encoding, "replace")))
        message = f"byte 0x{data[error.start]:02X} is not valid {encoding.upper()}"
        raise SpecError([Diagnostic("E001", message, Span(source, offset, offset + 1), _SAVE_AS_UTF8)]) from None


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, the zero bytes of the first character, which is ASCII in any spec, give the encoding away.
    match [byte == 0 for byte in data[:4]]:
        case [False, True, True, True]:
            return "utf-32-le"
        case [True, True, True, False]:
            return "utf-32-be"
        case [False, True, *_]:
            return "utf-16-le"
        case [True, False, *_]:
            return "utf-16-be"
    return "utf-8"


def make_source(text: str, path: str) -> Source:
    """The text without a byte order mark, and with line feeds for line ends."""
    _check_size(len(text), path)
    source = Source(path, _normalise(text))
    if found := _NOT_TEXT.search(source.text):
        message = f"this is not text: it holds the code U+{ord(found[0]):04X}"
        raise SpecError([Diagnostic("E001", message, Span(source, *found.span()), _SAVE_AS_UTF8)])
    return source


def _normalise(text: str) -> str:
    return text.lstrip("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def _check_size(size: int, path: str) -> None:
    if size > limits.FILE_BYTES:
        message = f"this spec is larger than the limit of {limits.FILE_BYTES >> 20} MiB"
        raise _about_file("E002", message, path, "split it into several files, and import them")


def _about_file(code: str, message: str, path: str, hint: str | None = None) -> SpecError:
    return SpecError([Diagnostic(code, message, Span(Source(path, ""), 0, 0), hint)])
