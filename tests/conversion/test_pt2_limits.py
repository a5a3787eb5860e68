"""A `.pt2` file cannot ask for much more than it holds, and a damaged one is a ValueError."""

import json
import pickle
import random
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from program_files import (
    MARKER,
    PROGRAM,
    SAMPLE,
    WEIGHTS,
    call,
    changed,
    marker_ran,
    pickled,
    saved,
    unzipped,
    varied,
    written,
    zipped,
)
from torch import nn

from halfwise.conversion._export import _archive, _entries, _pickles

pytestmark = pytest.mark.usefixtures("folder")
MIB = 1 << 20
BIAS = "config/layer.bias/tensor_meta"


@pytest.fixture
def small_allowance(monkeypatch):
    """A lower limit needs less padding, which is slow to compress."""
    monkeypatch.setattr(_entries, "_ALLOWANCE", MIB)


def refused(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            _archive.load(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def with_sample(data):
    return varied() | {SAMPLE: zipped(unzipped(varied()[SAMPLE]) | data, zipfile.ZIP_DEFLATED)}


@pytest.mark.usefixtures("small_allowance")
@pytest.mark.parametrize("name", [PROGRAM, WEIGHTS, SAMPLE, "data/weights/weight_0", "extra/a"])
def test_an_entry_is_not_expanded_without_limit(name):
    entries = varied()
    entries[name] = entries.get(name, b"") + b" " * 16 * MIB
    assert refused(written(entries, zipfile.ZIP_DEFLATED), "expands to over") < 4 * MIB


@pytest.mark.usefixtures("small_allowance")
def test_the_limit_is_on_the_whole_archive():
    entries = varied() | {f"extra/{i}": bytes(MIB // 2) for i in range(32)}
    assert refused(written(entries, zipfile.ZIP_DEFLATED), "expands to over") < 8 * MIB
    for name in "data.pkl", "data/0":
        assert refused(written(with_sample({name: bytes(16 * MIB)})), "expands to over") < 4 * MIB


@pytest.mark.usefixtures("small_allowance")
def test_weights_are_limited_only_by_the_size_of_their_file():
    layer = nn.Linear(1024, 1024)
    Path("m.pt2").write_bytes(saved(torch.export.export(layer, (torch.ones(1024),))))
    assert torch.equal(_archive.load(Path("m.pt2"))[0].state_dict["weight"], layer.weight)


def test_entries_are_counted(monkeypatch):
    path = written(varied() | {f"extra/{i}": b"" for i in range(100)})
    monkeypatch.setattr(_entries, "_MOST_ENTRIES", 100)
    refused(path, "over 100 entries")
    monkeypatch.setattr(_entries, "_LARGEST_DIRECTORY", 1000)
    refused(path, "list of entries")


def test_json_is_measured_before_it_is_parsed():
    refused(written(varied() | {PROGRAM: b"[" * 100_000}), "nested over 200 deep")
    custom = {"custom": '{"a":' * 300 + "1" + "}" * 300}
    refused(written(changed(varied(), "graph_module/metadata", custom)), "nested over 200 deep")
    many = written(varied() | {PROGRAM: b"[" + b"[]," * MIB + b"[]]"}, zipfile.ZIP_DEFLATED)
    assert refused(many, "expands to over") < 16 * MIB
    brackets_in_text = {"custom": json.dumps({"a": '\\"' + "[" * 300})}
    _archive.load(written(changed(varied(), "graph_module/metadata", brackets_in_text)))


def test_only_deflate_is_expanded():
    refused(written(varied(), zipfile.ZIP_BZIP2), "compressed in a way")


@pytest.mark.parametrize(
    ("place", "number", "message"),
    [
        ("sizes/0", 9, "larger than its bytes"),
        ("sizes/0", 1 << 40, "larger than its bytes"),
        ("strides/0", 1 << 62, "larger than its bytes"),
        ("storage_offset", 1, "larger than its bytes"),
        ("strides/0", -1, "no valid shape"),
        ("storage_offset", -1, "no valid shape"),
        ("sizes/0", 7, "does not fit its graph"),
    ],
)
def test_a_weight_lies_inside_its_bytes(place, number, message):
    refused(written(changed(varied(), f"{BIAS}/{place}/as_int", number, WEIGHTS)), message)


def test_a_weight_is_not_made_up():
    refused(written(varied() | {"data/weights/weight_0": b""}), "larger than its bytes")
    entries = changed(varied(), f"{BIAS}/strides/0/as_int", 0, WEIGHTS)
    refused(written(changed(entries, f"{BIAS}/sizes/0/as_int", 1 << 30, WEIGHTS)), "expands to")


class Allocates:
    def __reduce__(self):
        return bytearray, (1 << 33,)


def test_a_sample_asks_for_no_more_than_it_holds(monkeypatch):
    (_, mode), kwargs = call()
    shared = []
    for _ in range(40):
        shared = [shared, shared]
    endless = []
    endless.append(endless)
    for value, message in [
        (torch.ones(1).expand(1 << 30, 8), "expands to over"),
        (Allocates(), "more than tensors"),
        (shared, "over 100,000 values"),
        (endless, "nested over 50 deep"),
        ([torch.ones(1), torch.ones(1)], "what its inputs are"),
    ]:
        sample = pickled((({"x": value}, mode), kwargs))
        with pytest.raises(ValueError, match=message):
            _archive.load(written(varied() | {SAMPLE: sample}))
    refused(written(with_sample({"data/0": b"1234"})), "larger than its bytes")
    deep_key = pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 1000 + b"Ns."
    refused(written(with_sample({"data.pkl": deep_key})), "more than tensors")
    monkeypatch.setattr(_pickles, "_MOST_STEPS", 500)
    refused(written(with_sample({"data.pkl": deep_key})), "500 steps")


TEXTS = [
    MARKER,
    f"a={MARKER}",
    f'"+str({MARKER})+"',
    f"' or {MARKER} or '",
    f"\n{MARKER}\n",
    "",
    "self",
    "torch.os.abort",
]
VALUES = [None, True, -1, 0, 3, 1 << 62, 1 << 200, 0.5, [], {}, [[]], {"as_int": 1}, *TEXTS]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def flipped(data, rng):
    data = bytearray(data or b"0")
    for _ in range(rng.choice([1, 1, 4])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def mutated(rng):
    entries, kind = varied(), rng.random()
    name = rng.choice(list(entries))
    if kind < 0.1:
        return flipped(zipped(entries, rng.choice([0, 8])), rng)
    if kind < 0.2:
        entries[name] = rng.choice([flipped(entries[name], rng), rng.choice([*entries.values()])])
    elif kind < 0.25:
        del entries[name]
    elif kind < 0.4:
        entries = with_sample({"data.pkl": flipped(unzipped(entries[SAMPLE])["data.pkl"], rng)})
    else:
        root = json.loads(entries[name := rng.choice([PROGRAM] * 4 + [WEIGHTS])])
        found = list(places(root))
        texts = [(holder, key) for holder, key in found if isinstance(holder[key], str)]
        holder, key = rng.choice(texts if kind < 0.7 else found)
        if kind < 0.5:  # Every use of a name changes, so that the program stays consistent.
            old, new = json.dumps(holder[key]).encode(), json.dumps(rng.choice(TEXTS)).encode()
            return zipped({k: v.replace(old, new) for k, v in entries.items()})
        if kind < 0.7:
            cut = rng.randrange(len(holder[key]) + 1)
            holder[key] = holder[key][:cut] + rng.choice(TEXTS) + holder[key][cut:]
        elif kind < 0.9:
            holder[key] = rng.choice(VALUES)
        else:
            del holder[key]
        entries[name] = json.dumps(root).encode()
    return zipped(entries)


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_file_is_a_program_or_a_value_error():
    rng, path, loaded = random.Random(0), Path("m.pt2"), 0
    for _ in range(200):
        path.write_bytes(mutated(rng))
        try:
            program = _archive.load(path).program
        except ValueError as error:
            message = str(error)
        else:
            message, loaded = "", loaded + 1
            args, kwargs = call()
            try:
                program.module()(*args, **kwargs)
            except (RuntimeError, AssertionError, ValueError, TypeError, IndexError):
                loaded -= 1  # It is a program, but one that takes other inputs or fails.
        assert message.isprintable()
        assert not marker_ran()
    assert 20 < loaded < 100
