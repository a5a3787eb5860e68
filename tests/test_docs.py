"""The manual's code runs, its links lead somewhere, and what it copies from the code is current."""

import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from ranks import LOOPBACK, free_port

import halfwise as hw
from halfwise.cli import main
from halfwise.cli._app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
ON_RANKS = [DOCS / "distributed.md", DOCS / "reductions.md"]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


def blocks(page, language):
    return [text for found, text in BLOCK.findall(page.read_text()) if found == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def commands_of(program):
    found = {" ".join(c): c for page in PAGES for c in commands(page) if c[0] == program}
    return [pytest.param(words, id=line) for line, words in found.items()]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each(PAGES)
def test_no_block_escapes_the_tests_below(page):
    # A "text" block is output, or a list of names.
    languages = {language for language, _ in BLOCK.findall(page.read_text())}
    assert languages <= {"python", "sh", "text", "toml"}
    programs = {"halfwise", "make", *(["torchrun"] if page in ON_RANKS else [])}
    assert {words[0] for words in commands(page)} <= programs


@each([page for page in PAGES if blocks(page, "python") and page not in ON_RANKS])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("snippets.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path("snippets.py", run_name="snippets")  # Dynamo imports a function's module.


@each(ON_RANKS)
def test_snippets_run_on_two_ranks(page, tmp_path):
    ((_, *options, script),) = commands(ON_RANKS[0])
    (tmp_path / script).write_text("\n".join(blocks(page, "python")))
    meet = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *meet, *options, script],
        cwd=tmp_path,
        env={**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "PrecisionWarning" not in done.stderr


@each([page for page in PAGES if blocks(page, "toml")])
def test_policy_files_load(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "policy.toml").write_text(text)
        hw.Policy.load(tmp_path / "policy.toml")


@pytest.mark.parametrize("words", commands_of("make"))
def test_make_has_a_recipe(words):
    # Running these would install packages, and start this suite again.
    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


TRAIN = """
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(10):
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("words", commands_of("halfwise"))
def test_halfwise_commands_run(words, tmp_path, monkeypatch):
    from onnx import parser, save

    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    graph = "g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }"
    save(parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), "model.onnx")
    np.savez("inputs.npz", x=np.ones((2, 2), np.float32))
    brief = ["--steps=3", "--width=32", "--batch-size=1"] if words[1] == "demo" else []
    with pytest.raises(SystemExit) as exit:
        main([*words[1:], *brief])
    assert not exit.value.code
    assert all(Path(word).exists() for word in words if "." in word)


def test_the_page_of_commands_has_every_option():
    _, *sections = re.split(r"^## `halfwise ", (DOCS / "cli.md").read_text(), flags=re.M)
    listed = {s.partition("`")[0]: set(re.findall(r"^\| `(--[\w-]+)", s, re.M)) for s in sections}
    assert listed == {
        name: {option for p in command.params for option in p.opts if option.startswith("--")}
        for name, command in typer.main.get_command(app).commands.items()
    }


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Return the path and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    assert {path for path, _ in links(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}


def test_the_files_that_contributors_are_sent_to_exist():
    text = (DOCS / "contributing.md").read_text()
    for name in re.findall(r"`(?:python )?([\w/]+\.(?:py|cpp|h|sh|txt|toml|pt|json))`", text):
        assert (ROOT / name).exists() or (ROOT / "src" / "halfwise" / name).exists(), name


def test_docstring_examples():
    failed, tried = doctest.testmod(hw.functional)
    assert tried
    assert not failed


def test_the_table_of_accuracy_is_what_its_script_measures():
    script = runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"))
    table = PAGES[0].read_text().partition("| stock PyTorch | halfwise |\n")[2].partition("\n\n")[0]
    rows = [row[2:-2].split(" | ") for row in table.splitlines()[1:]]
    for (title, half, case), row in zip(script["CASES"], rows, strict=True):
        exact, ours = (script["measure"](case, script[n](half)) for n in ("Float64", "Halfwise"))
        assert ours == pytest.approx(exact, rel=torch.finfo(half).eps / 2, abs=0)
        del row[3]  # Stock's column may change with PyTorch's release.
        figures = map(script["shown"], [exact, ours])
        assert row == [title, str(half).removeprefix("torch."), *figures]


def test_the_api_reference_matches_the_code():
    script = runpy.run_path(str(ROOT / "scripts" / "api_page.py"))
    text = script["PAGE"].read_text()
    assert text == script["page"](), "Run scripts/api_page.py."
    # A public name in a module that the script does not know would be left out.
    modules = [m for name, m in vars(hw).items() if hasattr(m, "__all__") and name[0] != "_"]
    private = {hw.cli, hw.kernels, hw.ops, hw.pickled, hw.runtime}
    names = {name for m in {hw, *modules} - private for name in m.__all__}
    listed = re.findall(r"^#+ `(?:hw\.)?(\w+)`", text, re.M)
    assert names <= set(listed)
    sources = "".join(path.read_text() for path in ROOT.glob("src/halfwise/**/*.py"))
    assert set(re.findall(r"HALFWISE_\w+", text)) == set(re.findall(r"HALFWISE_\w+", sources))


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


def test_the_chart_of_speed_matches_its_table():
    script = runpy.run_path(str(ROOT / "scripts" / "speed_chart.py"))
    assert (DOCS / "speed.svg").read_text() == script["chart"](), "Run scripts/speed_chart.py."


def test_figures_replace_only_their_own_table(monkeypatch):
    rewritten = runpy.run_path(str(ROOT / "scripts" / "figures.py"))["rewritten"]
    old, new = (f"| a | b |\n|---|---|\n| x | {figure} |\n" for figure in (1, 2))
    rest = f"\nWords.\n\n{old}\n<!-- two.py -->\n\n{old}"
    output = f"Words.\n| c |\n|---|\n\n{new}"
    page = f"<!-- one.py -->\n\n{old}{rest}"
    assert rewritten(page, "one.py", output) == f"<!-- one.py -->\n\n{new}{rest}"
    with pytest.raises(SystemExit, match=r"printed no table that starts with \| a \|"):
        rewritten(page, "one.py", "| c |\n|---|\n")
    both = "<!-- one.py, with bfloat16 -->\n\n{}\n<!-- one.py, without bfloat16 -->\n\n{}".format
    for products, expected in ("stock", both(new, old)), ("widened", both(old, new)):
        monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
        assert rewritten(both(old, old), "one.py", output) == expected
