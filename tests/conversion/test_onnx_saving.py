"""Saving an ONNX model with external data: at any instant the files are the old pair or the new."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from model_files import X, original

import halfwise as hw

pytestmark = pytest.mark.usefixtures("folder")

PAIR = ["out.onnx", "out.onnx.data"]
STEPS = "fsync", "link", "replace", "unlink"


@pytest.fixture
def results(folder):
    """An old result, a new one with other weights in another type, and the new one as one file."""
    other = original()
    for tensor in other.graph.initializer:
        tensor.raw_data = (-3 * onnx.numpy_helper.to_array(tensor)).tobytes()
    single = hw.convert(other)
    onnx.save(original(), "a.onnx", save_as_external_data=True, location="a.data")
    onnx.save(other, "b.onnx", save_as_external_data=True, location="b.data")
    (folder / "to").mkdir()
    return hw.convert("a.onnx", half_weights=False), hw.convert("b.onnx"), single


def outputs(path):
    """Load the file in both libraries, which must agree."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sources = str(path), onnx.load(path).SerializeToString()
    first, second = (ort.InferenceSession(s, options).run(None, {"x": X})[0] for s in sources)
    np.testing.assert_allclose(first, second, atol=1e-4)
    return first.round(2).tobytes()


def before_and_after_each_step(patch, action):
    def wrap(step):
        def wrapped(*arguments, **options):
            action()
            step(*arguments, **options)
            action()

        return wrapped

    for name in STEPS:
        patch.setattr(os, name, wrap(getattr(os, name)))


@pytest.mark.parametrize(("first", "second"), [(0, 1), (0, 2), (2, 0)])
def test_a_save_that_is_killed_at_any_step(results, monkeypatch, first, second):
    results[first].save("to/out.onnx")
    old, states = outputs("to/out.onnx"), []

    def snapshot():
        states.append(shutil.copytree("to", f"state{len(states)}"))
        assert all(path.stat().st_nlink == 1 for path in Path("to").glob("*.data"))

    with monkeypatch.context() as patch:
        before_and_after_each_step(patch, snapshot)
        results[second].save("to/out.onnx")
    new, finished = outputs("to/out.onnx"), PAIR[:1] if second == 2 else PAIR
    assert sorted(os.listdir("to")) == finished
    seen = [outputs(f"{state}/out.onnx") for state in states]
    assert [key for key, _ in itertools.groupby(seen)] == [old, new]
    for state in states:  # The next save removes the weights that this one was reading.
        read = {e.value for t in _skeleton(state).graph.initializer for e in t.external_data}
        results[second].save(f"{state}/out.onnx")
        assert read & set(os.listdir(state)) <= set(finished)


def _skeleton(folder):
    return onnx.load(f"{folder}/out.onnx", load_external_data=False)


@pytest.mark.parametrize("unnamed", [True, False])
@pytest.mark.parametrize("has_old", [True, False])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_a_save_that_fails_at_any_step(results, monkeypatch, fault, has_old, unnamed):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    results[0].save("old.onnx")
    results[1].save("new.onnx")
    old, new = outputs("old.onnx"), outputs("new.onnx")
    for failing in itertools.count():
        os.mkdir(place := f"to/{failing}")
        if has_old:
            results[0].save(f"{place}/out.onnx")
        steps, raised = itertools.count(), None

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise fault

        with monkeypatch.context() as patch:
            before_and_after_each_step(patch, fail)
            try:
                results[1].save(f"{place}/out.onnx")
            except type(fault) as error:
                raised = error
        if has_old or os.listdir(place):
            assert sorted(os.listdir(place)) == PAIR
            assert outputs(f"{place}/out.onnx") in ((old, new) if raised else (new,))
        assert not isinstance(raised, OSError) or os.path.abspath(place) in str(raised)
        if next(steps) <= failing:
            break
    assert failing > 8


def test_one_file_over_a_pair_spares_data_that_is_not_the_old_models(results, folder):
    (folder / "out.onnx.data").write_bytes(b"another model's")
    for _ in range(2):
        results[2].save("out.onnx")
    assert (folder / "out.onnx.data").read_bytes() == b"another model's"


def test_the_inputs_data_is_never_replaced_or_deleted(results, folder, monkeypatch):
    results[0].save("out.onnx")
    shutil.copy("out.onnx", "copy.onnx")
    result = hw.convert("copy.onnx")
    monkeypatch.chdir("to")
    for name in "copy.onnx", "out.onnx":
        with pytest.raises(ValueError, match="overwrite the input"):
            result.save(folder / name)
    # Its only external tensor is small, so the result is one file.
    small = original()
    onnx.external_data_helper.set_external_data(small.graph.initializer[0], "s.onnx.data")
    for tensor in small.graph.initializer[1:]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.ones((1, 1), "f"), tensor.name))
    onnx.save(small, "s.onnx")
    shutil.copy("s.onnx", "input.onnx")
    hw.convert("input.onnx", policy="float32").save("s.onnx")
    assert os.path.getsize("s.onnx.data") == 4 * 64


def test_links_to_another_pair_leave_that_pair_whole(results):
    results[0].save("to/out.onnx")
    old = outputs("to/out.onnx")
    os.symlink("to/out.onnx", "out.onnx")
    results[1].save("out.onnx")
    new = outputs("out.onnx")
    assert outputs("to/out.onnx") == old != new
    for name in PAIR:
        os.unlink(name)
        os.symlink(f"to/{name}", name)
    results[1].save("out.onnx")
    assert (outputs("to/out.onnx"), outputs("out.onnx")) == (old, new)


def test_a_link_in_the_same_folder_is_followed(results):
    results[0].save("real.onnx")
    old = outputs("real.onnx")
    os.symlink("real.onnx", "out.onnx")
    results[1].save("out.onnx")
    assert os.path.islink("out.onnx")
    assert outputs("out.onnx") == outputs("real.onnx") != old
