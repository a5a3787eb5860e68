"""Text files as people save them."""

import codecs
import gzip
import random
import unicodedata

import pytest
import torch

from halfwise.cli import _corpus

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "unmarked utf-16-le": lambda text: text.encode("utf-16-le"),
    "unmarked utf-16-be": lambda text: text.encode("utf-16-be"),
    "unmarked utf-32-le": lambda text: text.encode("utf-32-le"),
    "unmarked utf-32-be": lambda text: text.encode("utf-32-be"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "stray zero": lambda text: text.replace("\n", "\0\n\0", 1).encode(),
    "colours": lambda text: f"\x1b[1;31m{text}\x1b[0m".encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}
OTHER_SCRIPTS = "Кот видит мышь.\n猫が魚を食べる。\nबिल्ली दूध पीती है।\n" * 100


def assert_same(actual, expected):
    assert actual.vocabulary == expected.vocabulary
    assert torch.equal(actual.training, expected.training)
    assert torch.equal(actual.held_out, expected.held_out)


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(form, prose, text_file):
    for text in (prose, OTHER_SCRIPTS):
        text_file.write_bytes(SAVED[form](text))
        assert_same(_corpus.read(str(text_file)), _corpus.from_text("clean", text))


def test_an_old_encoding_must_be_named(prose, text_file, refusal):
    text_file.write_bytes(prose.encode("cp1252") + b"\0\n\0")
    assert "--encoding" in refusal("demo", "--text", text_file)
    assert_same(_corpus.read(str(text_file), "cp1252"), _corpus.from_text("clean", prose))
    for name in ("klingon", "hex"):
        assert "not a text encoding" in refusal("demo", "--text", text_file, "--encoding", name)


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Кот видит мышь, и мышь видит сыр.\n", "cp1251"),
        ("猫が魚を食べる。犬は外で遊ぶ。\n", "shift_jis"),
        ("一天早上我们在公园里散步。\n", "gbk"),
        ("# coding: latin-1, café\n", "mac_roman"),
    ],
)
def test_an_old_encoding_is_never_guessed(line, encoding, text_file, refusal):
    text = line * 200  # Its length is even, so it might pass for UTF-16.
    text_file.write_bytes(text.encode(encoding))
    assert "--encoding" in refusal("demo", "--text", text_file)
    assert_same(_corpus.read(str(text_file), encoding), _corpus.from_text("clean", text))


def test_a_mark_beats_the_named_encoding(prose, text_file, refusal):
    text_file.write_text(prose, "utf-8-sig")
    assert_same(_corpus.read(str(text_file), "cp1252"), _corpus.from_text("clean", prose))
    text_file.write_text(prose, "utf-8")
    assert "not valid ascii at byte" in refusal("demo", "--text", text_file, "--encoding", "ascii")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't stop---ever_2!", "don ' t stop - ever_2 !"),
        ("Кот видит", "кот видит"),
        ("बिल्ली दूध", "बिल्ली दूध"),
        ("猫がPythonを。", "猫 が python を 。"),
        ("고양이가 본다", "고양이가 본다"),
    ],
)
def test_words_of_any_script(text, tokens):
    assert _corpus.tokenize(text) == tokens.split()


def test_held_out_words_stay_out_of_the_vocabulary():
    corpus = _corpus.from_text("text", "one two " * 450 + "three " * 100)
    assert corpus.vocabulary == 3
    assert corpus.training.tolist() == [1, 2] * 450
    assert corpus.held_out.tolist() == [0] * 100


BAD = {
    "empty": (b"", "is empty"),
    "blank": (codecs.BOM_UTF8 + b" \r\n", "is empty"),
    "short": (b"only four words here", "too short"),
    "random": (random.Random(0).randbytes(20_000), "binary"),
    "zeros": (bytes(20_000), "binary"),
    "gzip": (gzip.compress(str(list(range(5000))).encode()), "binary"),
    "pdf": (b"%PDF-1.4\n%\xe2\xe3\n" + b"1 0 obj endobj\n" * 500, "binary"),
    "cut utf-16": (("word " * 2000).encode("utf-16")[:-1], "damaged"),
    "no repeats": (" ".join(map(str, range(2000))).encode(), "no word twice"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_gets_one_line(kind, text_file, refusal):
    data, cause = BAD[kind]
    text_file.write_bytes(data)
    line = refusal("demo", "--text", text_file)
    assert cause in line.replace(str(text_file), "")
    assert str(text_file) in line


def test_a_missing_file_a_folder_and_a_huge_file(tmp_path, text_file, refusal):
    assert "No such file" in refusal("demo", "--text", tmp_path / "absent")
    assert "is a folder" in refusal("demo", "--text", tmp_path)
    with text_file.open("wb") as file:
        file.truncate(_corpus.MOST_MEGABYTES * 10**6 + 1)
    assert "limit of 20 MB" in refusal("demo", "--text", text_file)


def test_a_file_name_stays_text(refusal):
    assert r"[red]\x1b[2J\n:cat:" in refusal("demo", "--text", "[red]\x1b[2J\n:cat:")
