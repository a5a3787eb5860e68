"""Fixtures that run a test on each set of kernels, and that measure error."""

import pytest
import torch

from halfwise import kernels


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*kernels.instruction_sets(), "reference"])
def any_kernels(request):
    """Choose each set of kernels in turn, for inputs that may fall back to the reference."""
    with kernels.use(request.param):
        yield request.param


@pytest.fixture
def backend(any_kernels):
    """Choose each set of kernels in turn, and check that it is the one that ran."""
    before = kernels.native_calls()
    yield any_kernels
    assert (kernels.native_calls() > before) == (any_kernels != "reference")


@pytest.fixture(params=kernels.instruction_sets())
def same_on_any_threads(request):
    """Return a check that `run()` gives the same tensors on 1, 2 and 5 threads."""

    def check(run):
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            before = kernels.native_calls()
            results.append(run())
            assert kernels.native_calls() > before
        for other in results[1:]:
            torch.testing.assert_close(other, results[0], rtol=0, atol=0)

    original = torch.get_num_threads()
    with kernels.use(request.param):
        yield check
    torch.set_num_threads(original)


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def assert_rounded():
    """Return a check that `actual` is the float64 `exact`, rounded once.

    Before that rounding it may be off by `units` float32 roundings of `scale`.
    """

    def check(actual, exact, *, units, scale=None):
        assert actual.shape == exact.shape
        info = torch.finfo(actual.dtype)
        finite = exact.to(actual.dtype).isfinite()
        torch.testing.assert_close(
            actual[~finite], exact.to(actual.dtype)[~finite], equal_nan=True, rtol=0, atol=0
        )
        spacing = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
        scale = exact.abs() if scale is None else scale
        excess = (actual.double() - exact).abs() - spacing / 2
        error = (excess / (scale * 2.0**-24 + 1e-45))[finite]
        assert (error <= units).all(), f"off by {error.max():.1f} units"

    return check


@pytest.fixture
def restrided():
    """Return a function that gives views with a tensor's shape, in awkward layouts.

    Their values are the tensor's, except where they overlap. Any gaps hold NaN.
    """

    def views(tensor):
        shape, dims = tensor.shape, range(tensor.dim())
        gap = torch.nan if tensor.is_floating_point() else 1
        for step in (1, 2):
            room = tensor.new_full([step * size + 1 for size in shape], gap)
            yield room[(slice(1, None, step),) * len(shape)].copy_(tensor)
        for dim in dims[:-1]:
            yield tensor.transpose(dim, dim + 1).contiguous().transpose(dim, dim + 1)
        for dim in dims:
            yield tensor.narrow(dim, 0, 1).expand(shape)
        flat = tensor.contiguous()
        yield flat.as_strided(shape, [1] * len(shape))
        yield flat.as_strided(shape, [flat.stride(dim) + 99 * (shape[dim] == 1) for dim in dims])

    return views
