"""Any order of passes, skips, edits, saves, loads and policy changes, beside a float32 twin."""

import copy
import io
import itertools

import torch
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn, optim
from toys import assert_same, batch

import halfwise as hw
from halfwise.training import LossScale, float32_state_dict

POLICIES = st.sampled_from(
    [hw.Policy(half, weights=w) for half in ("float16", "bfloat16") for w in ("float32", "master")]
    + [hw.Policy(weights="stochastic")]
)
WHICH, SEEDS = st.sampled_from([0, 1]), st.integers(0, 9)
EDITS = {
    "in place": lambda weight: weight.detach().mul_(0.5),
    "data": lambda weight: weight.data.neg_(),
    "new data": lambda weight: setattr(weight, "data", weight.data.flip(0)),
    "numpy": lambda weight: weight.detach().view(torch.int16).numpy()[0].fill(0),
    "fused": lambda weight: torch._foreach_neg_([weight.data]),
}
SCALE = LossScale(initial=64, floor=16, ceiling=256, growth_interval=2)


def parts():
    model = nn.Sequential(nn.Linear(8, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def assert_near(ours, theirs, tolerance):
    assert (ours.double() - theirs).norm() <= tolerance * (theirs.norm() + 0.05)


class Pair:
    """A prepared model, and a twin in plain PyTorch that takes only the good steps."""

    def __init__(self, policy):
        self.policy, self.ours, self.twin = policy, parts(), parts()
        self.prepare()
        self.saved = None
        self.begin_batch()

    def prepare(self):
        self.ours = hw.prepare(*self.ours, policy=self.policy, loss_scale=SCALE)
        self.align()

    def align(self):
        """Remove the twin's drift, so that each check is of one operation's error."""
        self.twin[0].load_state_dict(float32_state_dict(self.ours[0]))

    def begin_batch(self):
        for _, optimizer, _ in self.ours, self.twin:
            optimizer.zero_grad()
        self.is_open = self.is_bad = False

    def open(self):
        if not self.is_open:
            self.is_open, self.buffers = True, copy.deepcopy(dict(self.ours[0].named_buffers()))

    def step(self):
        (model, optimizer, scheduler), (twin, stock, its_scheduler) = self.ours, self.twin
        before = copy.deepcopy((dict(model.named_parameters()), optimizer.state_dict()["state"]))
        optimizer.step()
        scheduler.step()
        assert optimizer.last_step.applied != self.is_bad
        if self.is_bad:
            assert_same((dict(model.named_parameters()), optimizer.state_dict()["state"]), before)
            assert_same(dict(model.named_buffers()), self.buffers)
        else:
            stock.step()
            its_scheduler.step()
            for (name, ours), theirs in zip(
                model.named_parameters(), twin.parameters(), strict=True
            ):
                rounding = ours.abs().double().norm() / 128 if ours.dtype == torch.bfloat16 else 0
                update = theirs.double() - before[0][name]
                assert (ours.double() - theirs).norm() <= 0.1 * update.norm() + 1e-3 + rounding
            for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
                assert_near(ours, theirs.double(), 0.02)
        self.align()
        self.begin_batch()


class Training(RuleBasedStateMachine):
    @initialize(first=POLICIES, second=POLICIES)
    def start(self, first, second):
        torch.manual_seed(0)
        self.pairs = Pair(first), Pair(second)

    @rule(which=WHICH, seed=SEEDS, has_grad=st.booleans(), in_block=st.booleans())
    def evaluate(self, which, seed, has_grad, in_block):
        pair, x = self.pairs[which], batch(seed)[0]
        with torch.set_grad_enabled(has_grad), hw.autocast(pair.policy if in_block else "float32"):
            self.kept = pair.ours[0].eval()(x)  # Its graph lives on.
        assert_near(self.kept, pair.twin[0].eval()(x), 0.03)
        pair.ours[0].train(), pair.twin[0].train()

    @rule(which=WHICH, seed=SEEDS, fault=st.sampled_from([None, None, "loss", "gradient", "input"]))
    def backward(self, which, seed, fault):
        self.run([self.pairs[which]], seed, fault)

    @precondition(lambda self: not any(pair.is_open for pair in self.pairs))
    @rule(
        seed=SEEDS,
        fault=st.sampled_from([None, "loss", "gradient"]),
        order=st.sampled_from([1, -1]),
    )
    def step_on_one_loss(self, seed, fault, order):
        self.run(self.pairs, seed, fault)
        for pair in self.pairs[::order]:
            pair.step()

    def run(self, pairs, seed, fault):
        x = y = batch(seed)[0]
        x = x * torch.inf if fault == "input" else x
        for pair in pairs:
            pair.open()
            pair.is_bad |= fault is not None
            x, y = pair.ours[0](x), pair.twin[0](y)
            if fault == "gradient" and pair is pairs[0]:
                x.register_hook(lambda grad: grad * torch.inf)
        target = batch(seed + 10)[0]
        pairs[0].ours[1].backward(
            (x - target).square().mean() + (torch.nan if fault == "loss" else 0)
        )
        (y - target).square().mean().backward()
        for pair in (pair for pair in pairs if not pair.is_bad):
            ours, theirs = (
                torch.cat([weight.grad.double().flatten() for weight in side[0].parameters()])
                for side in (pair.ours, pair.twin)
            )
            assert_near(ours, theirs, 0.05)

    @precondition(lambda self: any(pair.is_open for pair in self.pairs))
    @rule(which=WHICH)
    def step(self, which):
        next(pair for pair in self.pairs[:: 1 - 2 * which] if pair.is_open).step()

    @rule(which=WHICH, edit=st.sampled_from(sorted(EDITS)), layer=st.sampled_from([0, 3]))
    def edit(self, which, edit, layer):
        for model, _, _ in self.pairs[which].ours, self.pairs[which].twin:
            EDITS[edit](model[layer].weight)

    @rule(which=WHICH)
    def save(self, which):
        pair, file = self.pairs[which], io.BytesIO()
        if not pair.is_open:
            torch.save(
                [[part.state_dict() for part in side] for side in (pair.ours, pair.twin)], file
            )
            pair.saved = file.getvalue()

    @rule(which=WHICH, order=st.sampled_from(list(itertools.permutations(range(3)))))
    def load(self, which, order):
        pair = self.pairs[which]
        if pair.saved:
            states = torch.load(io.BytesIO(pair.saved), weights_only=True)
            for side, state in zip((pair.ours, pair.twin), states, strict=True):
                for place in order:
                    side[place].load_state_dict(state[place])
            if pair.policy.weights == "stochastic":
                pair.align()
            pair.begin_batch()

    @rule(which=WHICH)
    def go_on_with_a_pickled_copy(self, which):
        pair, file = self.pairs[which], io.BytesIO()
        if not pair.is_open:
            torch.save(pair.ours, file)
            pair.ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    @rule(which=WHICH, policy=POLICIES)
    def change_policy(self, which, policy):
        pair = self.pairs[which]
        pair.policy, before = policy, copy.deepcopy(float32_state_dict(pair.ours[0]))
        twin_buffers = copy.deepcopy(dict(pair.twin[0].named_buffers()))
        pair.prepare()
        pair.twin[0].load_state_dict(twin_buffers, strict=False)
        if policy.weights != "stochastic":
            assert_same(pair.ours[0].state_dict(), before)

    @invariant()
    def the_parameters_are_the_twins(self):
        for pair in self.pairs:
            for ours, theirs in zip(
                pair.ours[0].parameters(), pair.twin[0].parameters(), strict=True
            ):
                assert torch.equal(ours.float(), theirs)
            assert pair.ours[2].get_last_lr() == pair.twin[2].get_last_lr()


TestTraining = Training.TestCase
TestTraining.settings = settings(
    max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
