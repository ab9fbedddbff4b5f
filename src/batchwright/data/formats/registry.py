"""Choose a file's format by its content. The extension only breaks ties."""

from typing import Protocol

from batchwright.data.files import DataFile
from batchwright.data.formats import arrow, conll, delimited, excel, fasttext, json_file, plain_text
from batchwright.data.rows import Parts
from batchwright.errors import BatchwrightError


class Format(Protocol):
    def recognises(self, file: DataFile) -> bool: ...

    def read(self, file: DataFile) -> Parts: ...


_BINARY: tuple[Format, ...] = (arrow, excel)
_TEXTUAL: tuple[Format, ...] = (json_file, fasttext, conll, delimited, plain_text)
_EXPORT = "Export its rows as CSV, JSONL or Parquet."
_UNREAD = (
    (b"SQLite format 3", "an SQLite database", _EXPORT),
    (b"\xd0\xcf\x11\xe0", "an old or password-protected Office file", "Save it as .xlsx or CSV, with no password."),
    (b"PK\x03\x04", "an office document or an inner archive", "Save it as .xlsx or CSV, or unpack it."),
    (b"%PDF-", "a PDF", "Save its text as a plain text file."),
    (b"{\\rtf", "a rich text document", "Save it as plain text."),
    (b"version https://git-lfs", "a Git LFS pointer", "Fetch the real file: git lfs pull"),
    (b"<!doctype html", "a web page", "If you downloaded it, use the link to the raw file."),
    (b"<html", "a web page", "If you downloaded it, use the link to the raw file."),
    (b"<?xml", "XML", _EXPORT),
)


def read_file(file: DataFile) -> Parts:
    reader = next((reader for reader in _BINARY if reader.recognises(file)), None) or _textual_format(file)
    if file.reading.records and reader not in (json_file, arrow):
        raise BatchwrightError(f"--records is for nested JSON, which {file.name} is not.", "Drop --records.")
    return reader.read(file)


def _textual_format(file: DataFile) -> Format:
    for magic, what, cure in _UNREAD:
        if file.magic.lstrip().lower().startswith(magic.lower()):
            raise BatchwrightError(f"{file.name} is {what}, which is not read as data.", cure)
    if file.magic[257:262] == b"ustar":
        raise BatchwrightError(f"{file.name} is a tar archive.", "Unpack it, and pass the folder.")
    if not file.is_text:
        cure = "Give JSON, JSONL, CSV, TSV, xlsx, Parquet, Arrow, CoNLL or plain text."
        raise BatchwrightError(
            f"{file.name} is a binary file in no known data format.", f"{cure} If it is text, name its --encoding."
        )
    if not file.head.strip():
        raise BatchwrightError(f"{file.name} is empty.", "Give data with at least one row.")
    return next(reader for reader in _TEXTUAL if reader.recognises(file))
