"""A saved report names no folder of the machine that it ran on."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from report_samples import overflow, report

import halfwise as hw
from halfwise.diagnosis import Report
from halfwise.diagnosis._paths import code_without_folders, relative_source, without_folders

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-v1.json"


@pytest.mark.parametrize(
    ("path", "short"),
    [
        ("/home/ann/work/train.py", "train.py"),
        ("/home/ann", "~"),
        ("/Users/Ann Lee/My Drive/train.py", "train.py"),
        ("/srv/o'brien/v1.2 (old)/train.py", "train.py"),
        ("/opt/venv/lib/python3.12/site-packages/timm/layers/mlp.py", "timm/layers/mlp.py"),
        ("/usr/lib/python3/dist-packages/six.py", "six.py"),
        ("/tmp/ipykernel_41/1234.py", "1234.py"),
        ("/train.py", "train.py"),
        ("~/work/train.py", "train.py"),
        ("../../ann/work/train.py", "train.py"),
        ("file:///home/ann/work/train.py", "train.py"),
        (r"C:\Users\Ann Lee\work\train.py", "train.py"),
        (r"C:\Users\ann", "~"),
        (r"c:/Users/ann/train.py", "train.py"),
        (r"C:\Program Files (x86)\Python\Lib\site-packages\timm\mlp.py", "timm/mlp.py"),
        (r"\\server\ann\train.py", "train.py"),
        (r"\\?\C:\Users\ann\train.py", "train.py"),
    ],
)
def test_a_path_anywhere(path, short):
    assert relative_source(f"{path}:12") == f"{short}:12"
    for form in "No file {!r}.", "at {}:3, then", "--data={}", "({}) and [{}]", 'File "{}", line 3':
        text = without_folders(form.format(path, path))
        assert text.replace('"', "'") == form.format(short, short).replace('"', "'")


@pytest.mark.parametrize(
    "text",
    [
        "3/4 of the rows, and/or 5 / 6 at 9 MB /s",
        "See https://example.org/home/docs/page.html",
        "nets/blocks/mlp.py:3",
        "<ipython-input-3-9f2>:2",
        r"name + '/weight', re.split('\\d+\\s', '/')",
    ],
)
def test_what_is_no_path_stays(text):
    assert without_folders(text) == relative_source(text) == text


def test_the_words_between_paths_stay():
    text = "Cannot copy /a/b/c.pt to /d/e/f: /g/h.pt has 3/4 rows"
    assert without_folders(text) == "Cannot copy c.pt to f: h.pt has 3/4 rows"
    assert code_without_folders("a /b/c + load('/d/e/f.pt')") == "a /b/c + load('f.pt')"


def test_the_home_folder_is_never_named(monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, "/nfs/ann")
    assert without_folders("in /nfs/ann, or x/nfs/ann/y") == "in ~, or x~/y"


@pytest.mark.parametrize("is_regular", [False, True])
def test_a_file_is_named_from_its_package(is_regular, tmp_path, monkeypatch):
    folder = tmp_path / "audited_nets" / "blocks"
    folder.mkdir(parents=True)
    (folder / "mlp.py").write_text(f"def run(x):\n    return x * x  # from {tmp_path}/notes.txt\n")
    for package in (folder, folder.parent) if is_regular else ():
        (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(folder)
    run = importlib.import_module("audited_nets.blocks.mlp").run
    for name in [name for name in sys.modules if name.startswith("audited_nets")]:
        module = sys.modules.pop(name)
        if not is_regular:
            monkeypatch.setitem(sys.modules, name, module)
    with hw.audit() as live:
        run(torch.full([4], 300.0).half())
    live.save("a.json")
    live.save("a.html")
    for text in Path("a.json").read_text(), Path("a.html").read_text(), live._repr_html_():
        assert tmp_path.name not in text
        assert "audited_nets/blocks/mlp.py:2" in text
        assert "x * x  # from notes.txt" in text
    assert "source  mlp.py:2" in str(live)
    assert live.findings[0].source == f"{folder / 'mlp.py'}:2"
    assert Report.load("a.json").findings == live.findings
    assert live.findings != [overflow()]


def test_an_old_report_opens_whole_and_is_saved_without_folders(tmp_path):
    table = json.loads(FIXTURE.read_text())
    sources = [r"C:\Users\ann\a\model.py:1", r"C:\Users\ann\b\model.py:1"]
    for finding, source in zip(table["findings"], sources, strict=True):
        finding.update(source=source, message=f"See {source}.", fix=f"# in {source}")
    table.update(notes=sources, failure=f"OSError: {sources[0]!r}")
    table["source_lines"] = dict(zip(sources, ["first()", "second()"], strict=True))
    (tmp_path / "old.json").write_text(json.dumps(table))
    old = Report.load(tmp_path / "old.json")
    assert [finding.source for finding in old.findings] == old.notes == sources
    for name in "new.json", "new.html":
        old.save(tmp_path / name)
        assert "Users" not in (tmp_path / name).read_text()
    lines = json.loads((tmp_path / "new.json").read_text())["source_lines"]
    assert lines == {"model.py:1": "first()", "model.py (2):1": "second()"}


def test_a_module_that_is_named_like_a_path_keeps_its_fix(tmp_path):
    report(findings=[overflow("/encoder/Conv")]).save(tmp_path / "a.json")
    assert "'/encoder/Conv'" in Report.load(tmp_path / "a.json").findings[0].fix
