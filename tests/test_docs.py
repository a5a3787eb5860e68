"""The manual's code runs, and its generated page is current."""

import doctest
import re
import runpy
from pathlib import Path

import pytest
import torch

import halfwise as hw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(snippets(page)), page.name, "exec"), {"__name__": "snippets"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_docstring_examples():
    failed, tried = doctest.testmod(hw.functional)
    assert tried
    assert not failed


def test_the_page_of_ops_matches_the_table():
    script = runpy.run_path(str(ROOT / "scripts" / "op_page.py"))
    text, listed = script["PAGE"].read_text(), {}
    for section in text.split("## Rule: ")[1:]:
        for accumulator, ops in re.findall(r"Accumulator: (.*)\.\n\n```text\n([^`]*)", section):
            listed |= dict.fromkeys(ops.split(), (section.splitlines()[0], accumulator))
    assert len(listed) > 600
    assert listed == {op: script["section_of"](op) for op in listed}
    if f"PyTorch {torch.__version__.rpartition('.')[0]}," in text:  # Other releases differ in ops.
        assert text == script["page"](), "Run scripts/op_page.py."
