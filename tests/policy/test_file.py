import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halfwise as hw
from halfwise.policy import When

SAMPLE = Path(__file__).parents[1] / "fixtures" / "policy-v1.toml"
POLICY = hw.Policy(
    "float16",
    weights="master",
    strict=True,
    ops={
        "softmax": "float32",
        "conv*": "follow",
        "interpolate": When("mode", ["bicubic", "bilinear"], "float32"),
    },
    modules={"blocks.*.norm": "float32", "head": "half"},
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return hw.Policy.load(path)

    return load


def test_format_1_opens():
    assert hw.Policy.load(SAMPLE) == POLICY


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.dictionaries(st.text().map(str.strip), st.sampled_from(["half", "float32"]), max_size=4))
def test_any_pattern_survives_the_file(tmp_path_factory, modules):
    path = tmp_path_factory.mktemp("policy") / "policy.toml"
    policy = POLICY.replace(modules=modules)
    policy.save(path)
    assert hw.Policy.load(path) == policy


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\t"),
        lambda text: text.replace("dtype", "DType").replace('"float16"', '" FP16 "'),
        lambda text: text.replace("[ops", "[OPS").replace("strict = true", "Strict=true"),
    ],
)
def test_files_as_people_save_them(load, resave):
    assert load(resave(SAMPLE.read_text())) == POLICY


def test_an_unquoted_path_is_a_path(load):
    assert load('[modules]\nencoder.head = "float32"').modules == {"encoder.head": "float32"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no policy"),
        ("dtype = float16", "line 1.*quotes"),
        ('dtyp = "fp16"', "Did you mean 'dtype'"),
        ('dtype = "fp16"\nDTYPE = "bf16"', "given twice"),
        ('version = 2\ndtype = "fp16"', "Upgrade halfwise"),
        ('[ops.pad]\nargument = "mode"', "lacks values and rule"),
        (b'dtype = "\xff"', "not UTF-8"),
        pytest.param("#" * 2_000_000, "at most 1,048,576 bytes", id="large"),
        pytest.param("a = " + "[" * 100_000, "nest at most", id="deep"),
        pytest.param("a." * 100_000 + "a = 1", "nest at most", id="dotted"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(load, content, cause):
    with pytest.raises(ValueError, match=f"policy.toml: .*{cause}"):
        load(content)


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "policy.toml"
    POLICY.save(path)
    with pytest.raises(ValueError, match="a file cannot hold"):
        hw.Policy(ops={"softmax": lambda *args, **kwargs: None}).save(path)

    def fail(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        hw.Policy().save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert hw.Policy.load(path) == POLICY
