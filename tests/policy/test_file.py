import os
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from mutations import check_reader, mutants

import halfwise as hw
from halfwise.policy import When
from halfwise.policy._names import catalogue
from halfwise.policy._rules import op_key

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
        lambda text: text.encode("utf-32"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: f"# Кот\n{text}".encode("utf-16-le"),
        lambda text: f"#猫\n{text}".encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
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
        ('" version" = 2\ndtype = "fp16"', "Upgrade halfwise"),
        ('version = 2\ndtype = "fp16"', "Upgrade halfwise"),
        ('[ops.pad]\nargument = "mode"', "lacks values and rule"),
        (b'dtype = "\xff"', "not UTF-8"),
        pytest.param("#" * 2_000_000, "at most 1,048,576 bytes", id="large"),
        pytest.param("a = " + "[" * 100_000, "nest at most", id="deep"),
        pytest.param("a." * 100_000 + "a = 1", "nest at most", id="dotted"),
        pytest.param('a = {"=".' + "a." * 100_000 + "a = 1}", "nest at most", id="inline"),
        pytest.param(f"strict = {('{' + 'a.' * 99 + 'a=') * 200}1{'}' * 200}", "nest", id="both"),
        pytest.param(f"[modules.{'a' * 2000}]\nb = 1", "at most 1,000 char", id="long table"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(load, content, cause):
    with pytest.raises(ValueError, match=f"policy.toml: .*{cause}"):
        load(content)


CONDITION = '{ argument = "mode", values = ["reflect"], rule = "float32" }'


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ('dtype = "fp16"\ndtype = "fp16"', "dtype"),
        ('dtype = "fp16"\n"\\u0064type" = "fp16"\n', "u0064type"),
        ('dtype = "fp16"\nDTYPE = "bf16"', "dtype"),
        ('strict = true\n" strict " = true', "strict"),
        ("version = 1\nVersion = 1\nstrict = true", "version"),
        ('[ops]\nexp = "half"\n[ops]\nlog = "half"', "ops"),
        ('[ops]\nexp = "half"\n[OPS]\nlog = "half"', "ops"),
        ('ops.exp = "half"\n[ops]\nlog = "half"', "ops"),
        ('ops = { exp = "half", exp = "half" }', "exp"),
        ("[ops]\nexp = 'half'\n'exp' = 'half' # again", "exp"),
        ('[ops]\nexp = "half"\nEXP = "half"', "exp"),
        ('[ops]\ncat = "half"\ntorch.concat = "half"', "cat"),
        ('[ops]\n"F.softmax" = "half"\nF.softmax = "follow"', "softmax"),
        ('[ops]\nGemm = "half"\n"onnx::gemm" = "half"', "onnx::Gemm"),
        ('[ops]\n"my::op" = "half"\n" my::op" = "half"', "my::op"),
        ('[ops]\npad = "half"\n[ops.pad]\nrule = "half"', "ops.pad"),
        (f'[ops]\npad = "half"\npad = [\n  {CONDITION},\n]', "pad"),
        (f'[ops]\npad = {CONDITION[:-1]}, Rule = "half" }}', "rule"),
        (f'[ops]\npad = [{CONDITION[:-1]}, " values" = [1] }}]', "values"),
        ('[modules]\nhead = "half"\n"head " = "float32"', "head"),
        ('[modules]\n"a.b" = "half"\na.b = "float32"', "a.b"),
        ('[modules]\n"a.b" = "half"\n[modules.a]\nb = "half"', "a.b"),
    ],
)
def test_a_key_given_twice_is_named(load, content, key):
    with pytest.raises(ValueError, match="given twice") as error:
        load(content)
    assert key in str(error.value).partition("policy.toml")[2]


def test_keys_that_only_look_alike(load):
    policy = load(
        '[ops]\nadd = "half"\n"onnx::Add" = "follow"\n[modules]\nhead = "half"\nHead = "float32"'
    )
    assert policy.ops == {"add": "half", "onnx::Add": "follow"}
    assert policy.modules == {"head": "half", "Head": "float32"}


def test_no_two_saved_ops_are_taken_for_one():
    assert all(op_key(key) == key for key in map(op_key, catalogue()))


def test_spaces_do_not_hide_a_second_rule_in_code():
    with pytest.raises(ValueError, match="'head' two rules"):
        hw.Policy(modules={"head": "half", " head": "float32"})


def test_a_damaged_file_opens_or_is_named(tmp_path):
    words = b"[ ] { } = . , ' \" \n [[ops]] true nan 1979-05-27 0x".split(b" ")
    hw.Policy.load(SAMPLE)  # The tables of ops are built once.
    for data in SAMPLE.read_bytes(), SAMPLE.read_text().encode("utf-16"):
        check_reader(hw.Policy.load, tmp_path / "p.toml", mutants(data, 200, words))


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
