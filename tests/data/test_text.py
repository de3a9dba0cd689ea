import pytest

from riva_kit.data.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("value", ["\u22122.97", "\u00b5m", "c\u00e9lula", "ASC\u2011H", "\u00d7", "\u03b1"])
def test_text_with_one_non_ascii_character_is_decoded(tmp_path, value, encoding):
    text = f"image,x,y,class\na.png,1,2,{value}\na.png,1,2,HSIL\n"
    (path := tmp_path / "cells.csv").write_bytes(text.encode(encoding))
    assert read_text(path) == text
