"""Example files: as people save them, and damaged."""

import numpy as np
import pytest
from model_files import X

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X}, "unknown input 'X'. Did you mean 'x'?"),
        ({"x": X.astype(np.float64)}, "wrong type: it gives x: float64 [4, 64]; the model takes"),
        ({"x": X[:, :5]}, "wrong shape"),
        ({"x": X[0]}, "wrong shape"),
        ({"0/x": X, "1/x": X[0]}, "Example 2 has the wrong shape"),
        ({}, "holds no arrays"),
    ],
)
def test_wrong_examples(refuses, arrays, message):
    np.savez("bad.npz", **arrays)
    refuses("m.onnx --examples bad.npz", message)
