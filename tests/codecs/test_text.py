import pytest

from helpers import decoded, outcome
from loaderbench import DataError

TEXTS = [
    "déjà vu",
    "a",
    "Привет",
    "Привет, мир",
    "你好、世界",
    "今日は晴れです。",
    "안녕 하세요",
    "नमस्ते जी",
    '{"a": "😀"}',
    "",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_encoding_with_and_without_a_bom(encoding, mark):
    for text in TEXTS:
        assert decoded((mark + text).encode(encoding), "a.txt")[0] == text
        lines = f"{mark} {text}x\r\ny\rz\n\n".encode(encoding)
        assert decoded(lines, "a.json")[0] == f"{text}x\ny\nz"


@pytest.mark.parametrize(
    "content",
    ["café".encode("latin-1"), "déjà vu!".encode("cp1252"), "Привет".encode("cp1251"), "a".encode("utf-32"), bytes(8)],
)
def test_other_encodings_are_refused_rather_than_misread(content):
    assert outcome(content, "a.lab") is DataError


@pytest.mark.parametrize("text", ["Hello wörld, déjà vu.", "Hello world", "Привет, мир", "你好、世界"])
@pytest.mark.parametrize("end", ["\0", "\0\n", "\0\r\n", "\0\0\0"])
def test_utf8_padded_with_nul_is_not_taken_for_utf16(text, end):
    assert outcome((text + end).encode(), "a.txt") is DataError
