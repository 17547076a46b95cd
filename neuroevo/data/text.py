"""What the readers of text share: a file as people save it, packed or not and in any usual encoding; and dates."""

import codecs
import contextlib
import datetime
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from neuroevo.base.errors import UsageError

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("neuroevo.cp1252", _as_windows_text)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """In Unicode or in Windows' Western code page. Any line ending reads as a newline."""
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            head = file.peek(4)
            encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8-sig")
            with io.TextIOWrapper(file, encoding, errors="neuroevo.cp1252") as text:
                yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: not a .gz file, or a damaged one ({error}).") from None


def iso_seconds(text: str) -> float:
    """An ISO date as seconds since 1970, in UTC unless it names a zone. Raises ValueError if it is none."""
    moment = datetime.datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
