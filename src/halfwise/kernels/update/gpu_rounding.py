"""The rounding of `rounding.py`, and the random bits of `random_bits.py`."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def round_with(value: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Round stochastically to bfloat16, by the low 16 bits of `words`."""
    # Rounding could carry out of any other NaN, or leave it with the bits of infinity.
    bits = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))
    bits += (words & 0xFFFF).to(tl.int32)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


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
