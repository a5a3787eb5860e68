"""A small text, and a way to run the command in this process."""

import collections
import random

import pytest

from halfwise.cli import main

Outcome = collections.namedtuple("Outcome", "status out err")


@pytest.fixture
def prose():
    choose = random.Random(0).choice
    parts = ("The café", "A naïve cat", "Zoë"), ("sees", "wants"), ("tea", "a mouse", "the sea")
    return "".join(" ".join(map(choose, parts)) + ".\n" for _ in range(300))


@pytest.fixture
def text_file(tmp_path, prose):
    path = tmp_path / "text.txt"
    path.write_text(prose, encoding="utf-8")
    return path


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(run):
    """Run a command that must fail with one line, and return that line."""

    def refusal(*arguments):
        status, out, err = run(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    return refusal
