"""The weight formats of `kernels/_formats.py`, and the random bits of `kernels/_random.py`."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def read_master(weight: tl.tensor, master: tl.tensor) -> tl.tensor:
    """Return the float32 value of a half weight. Edits to the weight win."""
    wide = weight.to(tl.float32)
    if master.dtype == tl.float32:
        value = tl.where(master.to(weight.dtype).to(tl.float32) == wide, master, wide)
    else:
        # A stale remainder would turn zero or infinity into NaN.
        remainder = tl.where((tl.abs(wide) < float("inf")) & (wide != 0), master.to(tl.int32), 0)
        value = (wide.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)
    return value


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    """Return a float32's bits, with a NaN that survives rounding in place of any other."""
    return tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))


@triton.jit
def upper_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def round_with(value: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Round stochastically to bfloat16, by the low 16 bits of `words`."""
    return upper_half(bits_of(value) + (words & 0xFFFF).to(tl.int32))


@triton.jit
def random_key(seed: tl.tensor, stream: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    return _mix(_mix(seed.to(tl.uint64)) + stream.to(tl.uint64) * 2 + DRAW)


@triton.jit
def random_words(key: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Return 32 random bits for each place in memory order."""
    words = places.to(tl.uint32) + key.to(tl.uint32)
    words = ((words ^ (words >> 16)) * 0x85EBCA6B) ^ (key >> 32).to(tl.uint32)
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Apply the SplitMix64 function."""
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
