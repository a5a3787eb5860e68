"""Text as word numbers, split for training and for judging."""

import collections
import dataclasses
import importlib
import re
import unicodedata

import torch
from torch import Tensor

from halfwise.cli._terminal import InputError
from halfwise.cli._text_file import read_text

CONTEXT = 64
MOST_MEGABYTES = 20
FEWEST_TOKENS = 1000
_LARGEST_VOCABULARY = 4096
_MOST_HELD_OUT = 128 * CONTEXT + 1
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words, so a character is a token.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\U00020000-\U0003ffff"
)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text's tokens. Number 0 stands for every word outside the vocabulary."""

    name: str
    training: Tensor
    held_out: Tensor
    vocabulary: int


def python_documentation() -> Corpus:
    """Return the language reference that Python's `help` shows."""
    try:
        topics = importlib.import_module("pydoc_data.topics").topics
    except ImportError:
        raise InputError("This Python has no pydoc_data. Name a text with --text FILE.") from None
    # Topics quote each other, which would put training text in the held-out part.
    paragraphs = (part.strip() for topic in topics.values() for part in topic.split("\n\n"))
    return from_text("Python's documentation", "\n".join(dict.fromkeys(paragraphs)))


def read(path: str, encoding: str | None = None) -> Corpus:
    """Return the text in a file."""
    return from_text(path, read_text(path, encoding, MOST_MEGABYTES))


def from_text(name: str, text: str) -> Corpus:
    """Number the tokens, and hold out the last tenth, or less of a long text."""
    tokens = tokenize(text)
    if len(tokens) < FEWEST_TOKENS:
        found = f"is too short, at {len(tokens):,}" if tokens else "is empty"
        raise InputError(f"{name} {found}: the demo needs {FEWEST_TOKENS:,} words or more.")
    split = len(tokens) - min(len(tokens) // 10, _MOST_HELD_OUT)
    common = collections.Counter(tokens[:split]).most_common(_LARGEST_VOCABULARY - 1)
    # Words seen once stay unknown, so that the model learns to expect unknown words.
    numbers = {word: number for number, (word, count) in enumerate(common, 1) if count > 1}
    if not numbers:
        raise InputError(f"{name} uses no word twice, so there is nothing to learn. Try prose.")
    numbered = torch.tensor([numbers.get(token, 0) for token in tokens], device="cpu")
    return Corpus(name, numbered[:split], numbered[split:], len(numbers) + 1)


def tokenize(text: str) -> list[str]:
    """Split text into lower-case words and punctuation marks. A run of one mark counts once."""
    text = unicodedata.normalize("NFKC", _TERMINAL_CODE.sub("", text)).lower()
    kinds = {character: unicodedata.category(character) for character in set(text)}
    invisible = "".join(c for c, kind in kinds.items() if kind in ("Cc", "Cf") and not c.isspace())
    if invisible:
        text = re.sub(f"[{invisible}]", "", text)
    # `\w` leaves out the vowel signs and accents that many scripts need inside a word.
    signs = "".join(c for c, kind in kinds.items() if kind.startswith("M"))
    letter = rf"[^\W{_UNSPACED}]" + (f"|[{signs}]" if signs else "")
    pattern = rf"((?:{letter})++|\w)|(\S)\2*+"
    return [word or mark for word, mark in re.findall(pattern, text)]
