"""Decoding text files, and escaping text that a spreadsheet would evaluate as a formula."""

import re
from contextlib import suppress
from pathlib import Path

from charset_normalizer import from_bytes

from riva_kit.messages import UserError

MAX_TEXT_MB = 200
# Text that already has leading apostrophes gets another, so that escaping is reversible.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def read_text(path: Path) -> str:
    """Decode a UTF-8, UTF-16 or Windows-1252 file. Raises UserError if it is missing, binary or too large."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_TEXT_MB * 1_000_000:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_MB} MB. Keep fewer rows.")
    content = path.read_bytes()
    if b"\0" not in content:  # UTF-16 can be valid UTF-8 too.
        with suppress(UnicodeDecodeError):  # The detector takes some valid UTF-8 for Windows-1252.
            return content.decode("utf-8-sig")
    decoded = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if decoded is None:
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text (in Excel: CSV UTF-8).")
    return str(decoded)


def escape_spreadsheet_text(text: str) -> str:
    """Prefix an apostrophe if `text` starts like a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_spreadsheet_text(text: str) -> str:
    """The inverse of `escape_spreadsheet_text`."""
    return text.removeprefix("'") if _FORMULA.match(text) else text
