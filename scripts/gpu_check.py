"""Says what this interpreter lacks for `make test-gpu` and `make bench-gpu`."""

import importlib.util
import sys

NEEDED = """
    torch triton charset_normalizer numpy pydantic rich safetensors scipy tomli_w typer
    scikit_build_core nanobind
    pytest xdist expecttest hypothesis ml_dtypes onnx onnx_ir onnxruntime
    accelerate lightning transformers
"""

if __name__ == "__main__":
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Name another with PYTHON=, or run once, "
            "with the network: pip install '.[dev]' scikit-build-core nanobind"
        )
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} in {sys.executable} finds no CUDA device.")
