import pytest

from overspill._base.text import clean_pasted, decode

# Statistical detectors misread texts as short, or as nearly ASCII, as these.
TEXTS = ["", "7", "7\n", "12\n34\n", "é", "pool = '8GiB' # café\n", "7\xa0\n", "+AGE-", "日本"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_selects_the_encoding_and_is_dropped(text, encoding):
    assert decode(("\ufeff" + text).encode(encoding)) == text


@pytest.mark.parametrize("text", [*TEXTS, "\0\0\0\0NVRM: Xid 79", "bush hid the facts"])
def test_anything_else_is_utf_8(text):
    assert decode(text.encode()) == text


def test_invalid_bytes_spoil_only_themselves():
    assert decode("café 7\n".encode("cp1252") + "é".encode()) == "caf\ufffd 7\né"
    assert decode("78".encode("utf-16")[:-1]) == "7\ufffd"


def test_cleaning_a_paste_keeps_its_lines():
    pasted = "> \x1b[32ma\x1b[0m\xa0=\u200b “b”\r\n> > ^[[4mc^[[0m\r\r\n\rd > e"
    assert clean_pasted(pasted) == 'a = "b"\nc\n\nd > e'
