"""Seeded damage to files, for the tests of readers."""

import random
import tracemalloc

_NUMBERS = b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"-1", b"9" * 12, b"1e999"


def mutants(data, count, words=()):
    """Yield copies of `data` with a few bytes changed, cut, repeated or inserted."""
    rng = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, span = rng.randrange(len(changed) + 1), rng.choice([1, 2, 8, 40])
            word = rng.choice([*_NUMBERS, *words])
            start = rng.randrange(len(data))
            cut, new = rng.choice(
                [
                    (1, rng.randbytes(1)),
                    (len(word), word),
                    (0, word),
                    (span, b""),
                    (0, data[start : start + span]),
                ]
            )
            changed[at : at + cut] = new
        yield bytes(changed if rng.random() > 0.03 else changed[:at])


def check_reader(read, path, files):
    """Each file gives a value, or one line that names it, in little memory. Both must happen."""
    opened, complaints = 0, []
    with peak_under(20 << 20):
        for data in files:
            path.write_bytes(data)
            try:
                read(path)
                opened += 1
            except ValueError as error:
                complaints.append(str(error))
    assert opened
    assert complaints
    assert [c for c in complaints if path.name not in c or "\n" in c] == []


class peak_under:
    """Assert that a block's Python and NumPy allocations stay under a number of bytes."""

    def __init__(self, most):
        self.most = most

    def __enter__(self):
        tracemalloc.start()

    def __exit__(self, *_):
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < self.most
