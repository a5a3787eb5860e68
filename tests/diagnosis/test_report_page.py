"""A report as a page and in a notebook."""

import dataclasses
import html
import json
import math
import os
import re
import shutil
import subprocess

import pytest
from report_samples import HOSTILE, SAVED, hostile, layers, overflow, report, underflow

from halfwise.diagnosis import _html
from halfwise.diagnosis._findings import Layer, Magnitudes
from halfwise.diagnosis._html._axis import Axis, limits_of

USUAL = [layer.activations for layer in layers(50)]
MASK = Magnitudes(0.01, 1.0, 3.3e38, 3.38e38)


def page(made):
    return _html.render(*made._contents())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", None])
@pytest.mark.parametrize("outliers", [[], [MASK], [MASK] * 4 + [Magnitudes(1e-60, 1, 1, 1)]])
def test_the_axis_holds_everything_and_leaves_room_for_the_usual(dtype, outliers):
    axis = Axis(USUAL + outliers, limits_of(dtype))
    values = [x for each in USUAL + outliers for x in dataclasses.astuple(each)]
    places = [axis.place(value) for value in sorted([*values, *(limits_of(dtype) or ())])]
    assert places == sorted(places)
    assert 0 < places[0] < places[-1] < 100
    assert axis.place(10) - axis.place(1) > 4
    assert 3 <= len(axis.ticks) <= 8


def test_float16_is_drawn_to_scale():
    assert not Axis(USUAL, limits_of("float16")).breaks


@pytest.mark.parametrize("value", [0.0, -1.0, 1.0, 5e-324, math.inf, math.nan])
def test_any_magnitude_can_be_drawn(value):
    text = page(report(layers=[Layer("", Magnitudes(*[value] * 4), None), Layer("a", None, None)]))
    assert "1 layer against" in text
    assert not re.search("(nan|inf)%", text)


def test_links_lead_both_ways_and_never_outside():
    text = page(report(SAVED))
    links = set(re.findall(r'(?:href|src)="([^"]*)"', text))
    assert links == {"#layer-0", "#layer-1", "#finding-1", "#finding-2"}
    assert all(f'id="{link[1:]}"' in text for link in links)
    assert not re.search(r"url\(|@import|https?:", text)


def test_a_library_is_named_without_its_folder():
    text = page(report(findings=[overflow(source="/home/me/site-packages/models/t5.py:12")]))
    assert "<code>models/t5.py:12</code>" in text


def test_a_notebook_gets_no_script_and_no_stray_style():
    first, second = report(SAVED)._repr_html_(), report(SAVED)._repr_html_()
    assert "<script" not in first + report(hostile())._repr_html_()
    assert not set(re.findall(r' id="[^"]*"', first)) & set(re.findall(r' id="[^"]*"', second))
    style = re.sub(r"/\*.*?\*/", "", re.search("<style>(.*)</style>", first, re.S)[1], flags=re.S)
    selectors = [s.strip() for rule in re.findall(r"([^{}]+)\{", style) for s in rule.split(",")]
    assert all(selector.startswith((".hw-report", "@")) for selector in selectors)


# Each page is in a frame, which can be narrower than a window can.
HARNESS = """<!doctype html><meta charset="utf-8">%s<pre id="seen"></pre><script>
onload = () => {
  const [big, phone, unsafe, notebook] = [...Array(4).keys()].map((i) => frames[i].document);
  const shown = () => [...big.querySelectorAll("div.hw-row")].filter((r) => r.checkVisibility());
  const box = (selector, page = big) => page.querySelector(selector).getBoundingClientRect();
  const type = (text) => {
    const search = big.querySelector("input");
    search.value = text;
    search.dispatchEvent(new Event("input"));
    return shown().length;
  };
  const found = { atFirst: shown().length, filtered: type("MLP.up blocks.7"), cleared: type("") };
  big.querySelector("[type=checkbox]").click();
  found.marked = shown().length;
  type("nothing is called this");
  big.addEventListener("click", (event) => event.preventDefault());
  big.querySelector("#finding-1 a").click();
  const row = box("#layer-416"), head = box(".hw-head");
  found.followed = head.top === 0 && row.top > head.bottom && row.bottom < 700 && row.height > 0;
  const axis = box(".hw-axis"), track = box("#layer-416 .hw-track");
  found.aligned = axis.left === track.left && axis.width === track.width;
  const spill = (page) => page.documentElement.scrollWidth - page.documentElement.clientWidth;
  found.spill = [big, phone, unsafe].map(spill);
  found.phoneTrack = box(".hw-track", phone).width > 280;
  found.injected = Boolean(top.hit || unsafe.images.length || notebook.images.length);
  found.name = unsafe.querySelector("dd code").textContent;
  found.ink = frames[3].getComputedStyle(notebook.querySelector(".hw-message")).color;
  found.outside = frames[3].getComputedStyle(notebook.querySelector("i")).position;
  seen.textContent = JSON.stringify(found);
};
</script>"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser(tmp_path):
    many = layers(1000)
    findings = [overflow(many[416].module), underflow({many[0].module: 0.5, many[990].module: 0.1})]
    big = page(report(findings=findings, layers=many))
    notebook = f'<body style="color:rgb(1,2,3)"><i>a cell</i>{report(hostile())._repr_html_()}'
    frames = "".join(
        f'<iframe width="{width}" height="700" srcdoc="{html.escape(text)}"></iframe>'
        for width, text in [
            (1000, big),
            (340, big),
            (340, page(report(hostile()))),
            (800, notebook),
        ]
    )
    (tmp_path / "test.html").write_text(HARNESS % frames, "utf-8")
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((tmp_path / "test.html").as_uri())
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    seen = re.search('<pre id="seen">(.+)</pre>', done.stdout)
    assert seen, done.stderr
    assert json.loads(html.unescape(seen[1])) == {
        "atFirst": 10,
        "filtered": 11,
        "cleared": 10,
        "marked": 3,
        "followed": True,
        "aligned": True,
        "spill": [0, 0, 0],
        "phoneTrack": True,
        "injected": False,
        "name": HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e"),
        "ink": "rgb(1, 2, 3)",
        "outside": "static",
    }
