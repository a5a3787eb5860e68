"""What the tests of model and example files share."""

import os

from onnx_models import model, normal, weight

X = normal(4, 64)


def original():
    shapes, arrays = ("float[n,64] x", "float[n,64] y"), {"w": weight(1, 64), "v": weight(2, 64)}
    return model(
        "h = MatMul(x, w)  a = Add(h, b)  y = MatMul(a, v)", *shapes, b=normal(64), **arrays
    )


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)
