"""`make docs` refuses a faulty manual. Each test builds a tiny one with the real configuration."""

import shutil
from pathlib import Path

import pytest

pytest.importorskip("material", reason="`make docs` installs MkDocs.")
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[1]
SOUND = {
    "README.md": "# Home\n\n[a](docs/page.md#the-hosts-cost) [b](examples) `table[op](x)`",
    "CHANGELOG.md": "# Changes\n\n## Fixed\n\n[a](docs/page.md)",
    "examples/train.py": '"""Trains a model."""',
    "docs/page.md": "# The host's `cost`\n\n[a](../CHANGELOG.md#fixed) [b](../examples/train.py)",
}
FAULTS = {
    "link": ("docs/page.md", "[a](gone.md)", "gone.md"),
    "anchor": ("docs/page.md", "[a](../CHANGELOG.md#gone)", "#gone"),
    "own anchor": ("README.md", "[a](#gone)", "#gone"),
    "example": ("docs/page.md", "[a](../examples/gone.py)", "gone.py"),
    "link for the site alone": ("README.md", "[a](page.md)", "page.md"),
    "page outside the navigation": ("docs/new.md", "# New", "new.md"),
    "list": ("docs/page.md", "Steps:\n- one\n- two", "0 <li> on the site"),
}


def site(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts" / "site_hooks.py", folder / "scripts")
    shutil.copy(ROOT / "mkdocs.yml", folder)
    nav = ["index.md", "page.md", "examples.md", "changelog.md"]
    build(load_config(str(folder / "mkdocs.yml"), nav=nav))
    return lambda name: (folder / "build" / "site" / name).read_text()


def test_links_out_of_docs_lead_to_pages(tmp_path):
    page = site(tmp_path, SOUND)
    assert '<a href="page.html#the-hosts-cost">a</a>' in page("index.html")
    assert "<code>table[op](x)</code>" in page("index.html")
    assert '<a href="changelog.html#fixed">a</a>' in page("page.html")
    assert '<a href="files/examples/train.py.html">b</a>' in page("page.html")
    assert "Trains a model." in page("examples.html")
    assert "Trains a model." in page("files/examples/train.py.html")


@pytest.mark.parametrize(("name", "text", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_the_build(name, text, cause, tmp_path, caplog):
    with pytest.raises(Abort):
        site(tmp_path, {**SOUND, name: f"{SOUND.get(name, '')}\n\n{text}"})
    assert cause in caplog.text
