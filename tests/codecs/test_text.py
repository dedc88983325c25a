import pytest

from helpers import decoded, outcome, write
from loaderbench import DataError, GenericDataset
from loaderbench.cli import main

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_unicode_encoding_with_and_without_a_bom(encoding, mark):
    for text in TEXTS:
        assert decoded((mark + text).encode(encoding), "a.txt", encoding=encoding)[0] == text
        if mark or encoding == "utf-8" or text[:1].isascii():
            assert decoded((mark + text).encode(encoding), "a.txt")[0] == text
        lines = f"{mark} {text}x\r\ny\rz\n\n".encode(encoding)
        assert decoded(lines, "a.json")[0] == f"{text}x\ny\nz"


LEGACY = [("café", "latin-1"), ("Привет", "cp1251"), ("今天天气很好", "gbk"), ("你好", "gbk"), ("안녕하세요", "cp949")]


@pytest.mark.parametrize(("text", "encoding"), [*LEGACY, ("電話", "shift_jis"), ("Привет", "utf-16-le")])
def test_other_encodings_are_refused_until_they_are_named(text, encoding):
    with pytest.raises(DataError, match="--encoding"):
        decoded(text.encode(encoding), "a.lab")
    assert decoded(text.encode(encoding), "a.lab", encoding=encoding)[0] == text


@pytest.mark.parametrize("backend", ["lmdb", "memmap"])
def test_a_store_needs_no_encoding_and_ignores_one(run, tmp_path, backend):
    root = write(tmp_path / "d", {"text/a.txt": "你好".encode("gbk")})
    flags = [str(root), "-a", "text", "--backend", backend, "--encoding", "gbk"]
    assert main(["convert", *flags, "--to", "store", "--verify"]) == 0 == run(*flags, "--epochs", 1)[0]
    for dataset in (GenericDataset("store"), GenericDataset("store", encoding="gbk")):
        assert dataset[0]["text"] == "你好"
    assert "no text encoding 'gbkk'" in run(root, "-a", "text", "--encoding", "gbkk")[2]


@pytest.mark.parametrize("text", ["Hello wörld, déjà vu.", "Hello world", "Привет, мир", "你好、世界"])
@pytest.mark.parametrize("end", ["\0", "\0\n", "\0\r\n", "\0\0\0"])
def test_utf8_padded_with_nul_is_not_taken_for_utf16(text, end):
    assert outcome((text + end).encode(), "a.txt") is DataError
