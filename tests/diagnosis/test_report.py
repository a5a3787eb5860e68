"""A report as text and as JSON."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
from mutations import check_reader, mutants
from report_samples import SAVED, hostile, overflow, report, underflow

import halfwise as hw
from halfwise.diagnosis import _json, _text, _wording
from halfwise.diagnosis._report import Report

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-v1.json"


def test_it_follows_the_audit():
    summaries = [dataclasses.replace(SAVED, findings=())]
    live = Report(lambda: summaries[-1])
    assert live.findings == []
    summaries.append(SAVED)
    assert live.findings == list(SAVED.findings)
    assert (live.policy, live.notes) == (SAVED.policy, list(SAVED.notes))


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"steps": 1}, "No findings in float16 (1 step, 9 ops)."),
        ({"is_forecast": True}, "No findings forecast for float16 (9 ops)."),
        ({"dtype": None}, "No findings (9 ops), but nothing ran in half precision."),
        ({"dtype": None, "ops": 0}, "Nothing was audited: no op ran."),
        ({"failure": "KeyError: 1"}, "No findings in float16 (9 ops), but the run failed."),
        ({"findings": [overflow()]}, "1 finding in float16 (9 ops)."),
    ],
)
def test_the_verdict(fields, verdict):
    assert str(report(**fields)).splitlines()[0] == verdict


def test_the_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\n    y = self.up(x)\n")
    findings = [
        overflow("up", source=f"{tmp_path / 'net.py'}:2", count=3),
        underflow({"a": 0.001, "b": 0.999, "c": 0.5, "": 0.2}),
    ]
    made = report(findings=findings, steps=3, notes=["Mind this."], failure="OSError: one\ntwo")
    expected = """\
2 findings in float16 (3 steps, 9 ops), and the run failed.

1. Overflow in linear (addmm): forward, 3 times from step 1
   The result reached 212,000, and float16 ends at 65,504.
   module  up
   source  net.py:2
           y = self.up(x)
   fix
           policy = hw.Policy('float16', modules={'up': 'float32'})
           model = hw.prepare(model, policy=policy)

2. Underflow in mul: backward, in step 1
   Up to 62% of a layer's gradient was too small for float16.
   module  head
   source  model.py:30
   lost    >99% in b
            50% in c
            20% in (top level)
           and 1 more layer
   fix     scaler = torch.amp.GradScaler(init_scale=4096.0)

Failure: OSError: one
         two

Note: Mind this."""
    assert str(made) == repr(made) == expected


def test_many_findings_stay_short():
    text = str(report(findings=[overflow(f"m{i}") for i in range(200)]))
    assert len(text.splitlines()) < 100
    assert "20. Overflow in linear (addmm): m19, model.py:12" in text
    assert "And 180 more: overflow (180)." in text


def test_prose_is_wrapped_and_code_is_not():
    text = _text.render(*report(SAVED)._contents(), width=40)
    assert "212,000, and\n   float16" in text
    assert SAVED.findings[0].fix.splitlines()[0] in text


@pytest.mark.parametrize("source", ["", "<string>:1", "a:b", "/:3", "\0:1", f"{__file__}:99999"])
def test_a_source_need_not_be_readable(source):
    assert "Overflow" in str(report(findings=[overflow(source=source)]))


def test_control_characters_are_spelled_out():
    text = str(report(hostile()))
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\u202e" in text


def test_numbers():
    values = 65504.0, 0.25, 6.1035e-5, 1e-8, 3.39e38, 0.0, math.inf
    assert " ".join(map(_wording.number, values)) == "65,504 0.25 6.1e-5 1e-8 3.4e38 0 inf"


def test_version_1_still_opens_and_is_still_written(tmp_path):
    loaded = Report.load(FIXTURE)
    assert loaded._summarise() == SAVED
    assert "h = self.up(h)" in str(loaded)
    loaded.save(tmp_path / "again.JSON")
    written = json.loads((tmp_path / "again.JSON").read_text(), parse_constant=pytest.fail)
    # A key that was added since. Older readers skip it, and read the rest as before.
    assert [finding.pop("also_in") for finding in written["findings"]] == [[], []]
    assert written == json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "a.json").write_text(FIXTURE.read_text(), encoding)
    assert Report.load(tmp_path / "a.json")._summarise() == SAVED


def test_odd_values_can_be_saved(tmp_path):
    policy = hw.Policy(ops={"exp": lambda *args: None})
    odd = report(findings=[overflow("\udcff", value=math.nan, policy=policy)], policy=policy)
    odd.save(tmp_path / "a.html")
    odd.save(tmp_path / "a.json")
    (finding,) = Report.load(tmp_path / "a.json").findings
    assert (finding.module, finding.policy, math.isnan(finding.value)) == ("\udcff", None, True)


def test_a_loaded_report_opens_no_source_file(tmp_path):
    (tmp_path / "private.txt").write_text("a secret\n")
    table = json.loads(FIXTURE.read_text())
    table["findings"][0]["source"] = f"{tmp_path / 'private.txt'}:1"
    (tmp_path / "a.json").write_text(json.dumps(table))
    assert "secret" not in str(Report.load(tmp_path / "a.json"))


START = b'{"version": 1, "findings": '


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!doctype html>", "looks like HTML"),
        (START, "Not valid JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"[]", "not an audit report"),
        (b"[" * 200_000, "nests too deeply"),
        (b" " * 300_001, "at most 300,000 bytes"),
        (b'{"version": 2, "findings": []}', "Upgrade halfwise"),
        (b'{"version": true, "findings": []}', "version must be a whole number"),
        (START + b"{}}", "findings must be a list, not an object"),
        (START + b"[{}]}", r"findings\[0\].kind is missing"),
        (START + b'[], "steps": "3"}', 'steps must be a whole number, not "3"'),
        (START + b'[], "notes": ["a", 1]}', r"notes\[1\] must be a string, not 1"),
        (START + b'[], "source_lines": {"\\udcff": 1}}', "source_lines.* must be a string"),
        (START + b'[], "layers": [3]}', r"layers\[0\] must be an object, not 3"),
        (START + b'[], "policy": {"dtype": "fp17"}}', "policy: Unknown dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(data, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(_json, "MAX_BYTES", 300_000)
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"bad.json: .*{cause}"):
        Report.load(tmp_path / "bad.json")


def with_odd_values(value):
    """Yield copies of a JSON value, each with one part replaced."""
    yield from (None, -1, 0.0, 10**400, "nan", "", [], {"": []})
    if isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: odd} for odd in with_odd_values(item))
    elif isinstance(value, list) and value:
        yield from ([odd, *value[1:]] for odd in with_odd_values(value[0]))


def test_a_damaged_file_opens_or_is_named(tmp_path, monkeypatch):
    def read(path):
        loaded = Report.load(path)
        return str(loaded), loaded._repr_html_()

    monkeypatch.setattr(_json, "MAX_BYTES", 1 << 20)  # Reading reserves this much.
    read(FIXTURE)
    data = FIXTURE.read_bytes()
    odd = (json.dumps(table).encode() for table in with_odd_values(json.loads(data)))
    check_reader(read, tmp_path / "a.json", [*mutants(data, 100, [b"[", b'"', b"null"]), *odd])


def test_a_failed_save_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"End it with \.html or \.json"):
        report().save(tmp_path / "a.txt")
    with pytest.raises(FileNotFoundError, match="no folder"):
        report().save(tmp_path / "missing" / "a.html")
    assert not list(tmp_path.iterdir())
