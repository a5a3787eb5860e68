"""Made-up audits, for the tests of reports."""

import random

import halfwise as hw
from halfwise.diagnosis._findings import Finding, Layer, Magnitudes, Summary
from halfwise.diagnosis._report import Report
from halfwise.policy import When

HOSTILE = (
    "\"'></style></script><script>top.hit=1</script><img src=x onerror=top.hit=1>\x1b[2J\u202e"
)
PARTS = "attention.query attention.key attention.value attention.out attention norm mlp.up mlp.act"


def report(summary=None, **fields):
    return Report(lambda: summary or Summary(**{"dtype": "float16", "ops": 9, **fields}))


def overflow(module="blocks.1.mlp.up", **fields):
    policy = hw.Policy("float16", modules={module: "float32"})
    defaults = {
        "kind": "overflow",
        "op": "linear (addmm)",
        "phase": "forward",
        "source": "model.py:12",
        "message": "The result reached 212,000, and float16 ends at 65,504.",
        "fix": f"policy = hw.{policy!r}\nmodel = hw.prepare(model, policy=policy)",
        "value": 212000.0,
        "policy": policy,
    }
    return Finding(module=module, **{**defaults, **fields})


def underflow(layers):
    message = "Up to 62% of a layer's gradient was too small for float16."
    fix = "scaler = torch.amp.GradScaler(init_scale=4096.0)"
    return Finding(
        "underflow", "mul", "backward", "head", "model.py:30", message, fix, 0.62, 4096.0, layers
    )


def layers(count):
    uniform, parts = random.Random(0).uniform, [*PARTS.split(), "mlp.down", "mlp"]

    def around(decade):
        middle = 10 ** (decade + uniform(-0.5, 0.5))
        return Magnitudes(middle / 64, middle, middle * 6, middle * uniform(8, 30))

    return [
        Layer(f"blocks.{i // 10}.{parts[i % 10]}", around(i / count), around(2 * i / count - 6))
        for i in range(count)
    ]


def hostile():
    finding = Finding(*[HOSTILE] * 7, layers={HOSTILE: 0.5})
    magnitudes = Magnitudes(1e-3, 1.0, 4.0, 9.0)
    rows = [Layer(f"{HOSTILE}.{i}.{j}", magnitudes, None) for i in "01" for j in "abc"]
    rows.append(Layer(HOSTILE, magnitudes, magnitudes))
    return Summary([finding] * 25, rows, HOSTILE, notes=[HOSTILE], failure=HOSTILE)


# What tests/fixtures/audit-v1.json holds.
SAVED = Summary(
    findings=(
        overflow(value=float("inf"), count=3, first_step=2),
        underflow({"head": 0.62, "": 0.004}),
    ),
    layers=(
        Layer("blocks.1.mlp.up", Magnitudes(0.5, 64.0, 4096.0, 212000.0), None),
        Layer("head", Magnitudes(0.01, 1.0, 4.0, 9.5), Magnitudes(1e-10, 2e-8, 1e-6, 3e-6)),
    ),
    dtype="float16",
    is_forecast=True,
    steps=4,
    ops=1234,
    notes=("A naïve note.",),
    failure="ValueError: the loss is nan",
    policy=hw.Policy(
        "float16",
        ops={"interpolate": When("mode", ["bicubic"], "float32")},
        modules={"blocks.1.mlp.up": "float32"},
    ),
)
