"""A captured step, replayed, does all that eager steps do. Without a GPU, graphs are simulated."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from graphs import CudaGraph, side_stream, simulate_gpu
from torch import nn, optim
from torch.optim import lr_scheduler
from toys import assert_same, batch, network

import halfwise as hw
from halfwise import kernels
from halfwise.training import LossScale

INF, NAN = torch.inf, torch.nan
STOCHASTIC = hw.Policy("bfloat16", weights="stochastic")
TWO_POLICIES = pytest.mark.parametrize("policy", ["float16", STOCHASTIC], ids=["scaled", "half"])
HAS_GPU = torch.cuda.is_available()
ON_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))


@pytest.fixture(params=["simulated", ON_GPU])
def new_graph(request, monkeypatch):
    if request.param == "cuda":
        with torch.device("cuda"):
            yield CudaGraph
    elif HAS_GPU:
        pytest.skip("a real graph is at hand")
    else:
        nadam = sys.modules[optim.NAdam.__module__]
        monkeypatch.setattr(nadam, "_get_capturable_supported_devices", lambda **_: ["cpu"])
        with kernels.use("reference"):
            yield simulate_gpu(monkeypatch)


class Run:
    """A training run, on inputs that stay at one address."""

    def __init__(self, policy, kind=optim.AdamW, schedule=None, model=network, lr=None, **options):
        torch.manual_seed(0)
        self.policy, self.model = hw.Policy(policy) if isinstance(policy, str) else policy, model()
        optimizer = kind(self.model.parameters(), lr=torch.tensor(0.01) if lr is None else lr)
        self.scheduler = schedule and schedule(optimizer)
        if self.policy.dtype == torch.float16:
            options.setdefault("loss_scale", LossScale(initial=256, growth_interval=2))
        parts = self.model, optimizer, *filter(None, [self.scheduler])
        self.optimizer = hw.prepare(*parts, policy=self.policy, max_grad_norm=0.5, **options)[1]
        (self.x, self.y), self.gain = batch(), torch.ones(())
        self.seed, self.graph = 0, None

    def loss(self):
        with hw.autocast(self.policy):
            return F.mse_loss(self.model(self.x), self.y) * self.gain

    def step(self):
        self.optimizer.zero_grad()
        self.optimizer.backward(self.loss())
        self.optimizer.step()

    def warm_up(self):
        with side_stream():
            self.train(1, 1)
        return self

    def capture(self, new_graph):
        graph = new_graph()
        with graph.capture():
            self.step()
        self.graph = graph
        return self

    def train(self, *gains, is_eager=False):
        """Take a step for each factor on the loss. `None` stands for a batch that has a NaN."""
        for gain in gains:
            self.seed += 1
            torch.manual_seed(self.seed)
            self.x.copy_(batch(self.seed)[0])
            self.gain.fill_(gain or 1)
            if gain is None:
                self.x[0, 0] = NAN
            self.step() if is_eager or self.graph is None else self.graph.replay()
            if self.scheduler:
                self.scheduler.step()

    def state(self):
        state = self.optimizer.state_dict()
        groups = [{k: v for k, v in g.items() if v is not None} for g in state["param_groups"]]
        schedule = self.scheduler and (self.scheduler.last_epoch, self.scheduler.get_last_lr())
        return copy.deepcopy([self.model.state_dict(), state["state"], groups, schedule or 0])


def assert_agree(run, twin):
    assert repr(run.optimizer.last_step) == repr(twin.optimizer.last_step)
    assert_same(run.state(), twin.state())


def pair(new_graph, *args, kind=Run, **options):
    """Return a captured run, and one that stays eager."""
    return kind(*args, **options).warm_up().capture(new_graph), kind(*args, **options).warm_up()


def follow(run, twin, *gains):
    """Check each step. Return whether each was applied."""
    applied = []
    for gain in gains:
        for each in run, twin:
            each.train(gain)
        assert_agree(run, twin)
        applied.append(run.optimizer.last_step.applied)
    return applied


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 20)


def test_replays_give_the_bits_of_eager_steps(new_graph, policy):
    def model():
        return nn.Sequential(nn.Dropout(0.1), network())

    run, twin = pair(new_graph, policy, schedule=cosine, model=model)
    assert_agree(run, twin)  # The capture took no step.
    is_bfloat16 = policy.dtype == torch.bfloat16
    applied = follow(run, twin, 1, 1e7, None, 1, INF, 1, 1)
    assert applied == [True, is_bfloat16, False, True, False, True, True]
    assert run.optimizer.last_step.scale == (1 if is_bfloat16 else 512)
    assert run.scheduler.last_epoch == 2 + sum(applied)
    assert_same(*([w.grad for w in each.model.parameters()] for each in (run, twin)))


OPTIMIZERS = {
    "sgd": lambda weights, lr: optim.SGD(weights, lr, momentum=0.9, weight_decay=0.1),
    "number": lambda weights, lr: optim.Adam(weights, 0.01, capturable=True),
    "nadam": lambda weights, lr: optim.NAdam(weights, lr, capturable=True),
}


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
@TWO_POLICIES
def test_other_optimizers_and_eager_steps_in_between(new_graph, policy, kind):
    run, twin = pair(new_graph, policy, kind)
    assert follow(run, twin, 1, None) == [True, False]
    for each in run, twin:
        each.train(1, is_eager=True)
        each.train(1, INF)
        each.train(1, is_eager=True)
    assert follow(run, twin, 1) == [True]


class Accumulating(Run):
    def step(self):
        self.optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            self.optimizer.backward(self.loss())
        nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
        self.optimizer.step()


@TWO_POLICIES
def test_micro_batches_add_to_gradients_from_before(new_graph, policy):
    run, twin = pair(new_graph, policy, kind=Accumulating)
    for each in run, twin:
        each.optimizer.zero_grad()  # The graph still needs the tensors.
    assert follow(run, twin, 1, INF, 1) == [True, False, True]


def test_two_graphs_and_two_optimizers(new_graph):
    class Two(Run):
        def __init__(self, policy):
            super().__init__(policy, lambda weights, lr: optim.AdamW([*weights][:2], lr))
            rest = optim.SGD([*self.model.parameters()][2:], 0.1)
            self.other = hw.prepare(self.model, rest, policy=policy)[1]

        def step(self):
            self.other.zero_grad()
            super().step()
            self.other.step()

    run, twin = pair(new_graph, "float16", kind=Two)
    first, second = run.graph, run.capture(new_graph).graph
    for run.graph, gain in (first, 1), (second, 1e7), (first, None), (second, 1):
        assert follow(run, twin, gain) == [gain == 1]
        assert repr(run.other.last_step) == repr(twin.other.last_step)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_loading_after_the_capture(new_graph, is_wrapped):
    policy = STOCHASTIC if is_wrapped else "float16"
    run, twin = pair(new_graph, policy, schedule=cosine)
    twin.train(1, 1e7, 1)
    optimizer = run.optimizer if is_wrapped else run.optimizer._optimizer
    run.seed, state = twin.seed, copy.deepcopy(twin.optimizer.state_dict())
    state["param_groups"][0]["lr"] = float(state["param_groups"][0]["lr"])
    run.model.load_state_dict(twin.model.state_dict())
    optimizer.load_state_dict(state)
    run.scheduler.load_state_dict(twin.scheduler.state_dict())
    assert follow(run, twin, 1, 1) == [True, True]


def test_a_scheduler_that_is_made_after_the_capture(new_graph):
    run = Run("bfloat16").warm_up().capture(new_graph)
    run.scheduler = lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    run.train(INF, 1, INF, 1)
    assert run.optimizer.param_groups[0]["lr"] == torch.tensor(0.01) / 4


def test_hopeless_replays_are_reported_at_the_next_read(new_graph):
    run = Run("bfloat16", optim.SGD, model=lambda: nn.Linear(8, 2)).warm_up().capture(new_graph)
    run.train(*[1] * 30, *[INF] * 50)
    with pytest.warns(hw.PrecisionWarning), pytest.raises(hw.PrecisionError, match="50 steps in"):
        run.optimizer.last_step  # noqa: B018
    history = run.optimizer._stepper.history
    assert (history.applied, history.skipped) == (32, 50)
    assert run.optimizer.state_dict()["halfwise"]["steps"] == 32


def test_a_scheduler_may_change_only_the_rate(new_graph):
    run = Run("bfloat16", schedule=lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20))
    run.warm_up().capture(new_graph)
    with pytest.raises(hw.PrecisionError, match=r"next replay .*'betas'.*cycle_momentum=False"):
        run.train(1)


def test_a_change_that_the_graph_misses_is_reported(new_graph):
    run = Run("bfloat16").warm_up().capture(new_graph)
    run.train(1)
    run.optimizer.param_groups[0]["lr"] = 0.5
    assert run.optimizer.last_step.applied  # The user may be about to capture again.
    run.train(1)
    with pytest.raises(hw.PrecisionError, match=r"without the change to param_groups\[0\]\['lr'\]"):
        run.optimizer.last_step  # noqa: B018
    run.capture(new_graph).train(1)
    assert run.optimizer.last_step.applied


class Replacing(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x)


def with_closure(run):
    run.optimizer.step(lambda: run.optimizer.backward(run.loss()))


def with_step_hook(run):
    with run.optimizer.register_step_post_hook(lambda *_: None):
        run.step()


def with_gradient_hook(run):
    with run.model[0].weight.register_post_accumulate_grad_hook(lambda _: None):
        run.step()


def with_new_state(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(run.optimizer.state, run.model[0].weight)
        run.step()


REFUSED = {
    "closure": ({}, with_closure),
    "step hook": ({}, with_step_hook),
    "post-accumulate hook": ({}, with_gradient_hook),
    "yet to make": ({}, with_new_state),
    "optimizer.grad": ({}, lambda run: run.optimizer.grad(run.loss(), run.model[0].weight)),
    "reads what became": ({}, lambda run: run.optimizer.last_step),
    "after each replay": ({"schedule": cosine}, lambda run: (run.step(), run.scheduler.step())),
    "lr=torch.tensor": ({"schedule": cosine, "lr": 0.01}, Run.step),
    "Pass its optimizer": ({"kind": lambda weights, lr: optim.SGD([next(weights)], lr)}, Run.step),
    "capturable=True": ({"kind": functools.partial(optim.Adam, amsgrad=True), "lr": 0.1}, Run.step),
    "replaces a buffer": ({"model": Replacing}, Run.step),
    "zero_grad": ({"policy": STOCHASTIC}, lambda run: run.optimizer.backward(run.loss())),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_captured_is_refused_and_does_no_harm(new_graph, cause):
    options, action = REFUSED[cause]
    run, twin = (Run(**{"policy": "float16"} | options).warm_up() for _ in range(2))
    with pytest.raises(hw.PrecisionError, match=rf"{__file__}.*CUDA graph.*{cause}"):  # noqa: SIM117
        with new_graph().capture():
            action(run)
    for each in run, twin:
        each.model.zero_grad()
    assert follow(run, twin, 1) == [True]


def test_a_capture_needs_an_eager_step_first(new_graph):
    with pytest.raises(hw.PrecisionError, match="Take a whole step eagerly first"):
        Run("bfloat16", optim.SGD).capture(new_graph)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_batch_is_captured_whole_or_not_at_all(new_graph):
    run, graph = Run("float16").warm_up(), new_graph()
    with graph.capture():
        run.optimizer.zero_grad()
        run.optimizer.backward(run.loss())
    for _ in range(2):
        graph.replay()
        with pytest.raises(hw.PrecisionError, match=r"backward pass and optimizer.step\(\) togeth"):
            run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)
    run.optimizer.zero_grad()
    run.optimizer.backward(run.loss())
    with pytest.raises(hw.PrecisionError, match="together"), new_graph().capture():
        run.optimizer.step()
    run.optimizer.step()
    assert run.optimizer.last_step.applied


def test_evaluation_sees_the_replayed_weights(new_graph):
    run, twin = pair(new_graph, hw.Policy("float16", weights="master"))
    graph = new_graph()
    with graph.capture(), torch.no_grad():
        captured = run.model.eval()(run.x)
    for _ in range(2):
        follow(run, twin, 1)
        graph.replay()
        with torch.no_grad():
            assert_same([captured, run.model(run.x)], [twin.model.eval()(twin.x)] * 2)
        twin.model.train()


class Repeating(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        for _ in range(3):
            x = super().forward(x)
        return x[:, :2]


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_no_copy_of_a_weight_goes_stale_in_a_long_block(new_graph, weights):
    def train(is_captured):
        policy = hw.Policy("bfloat16", weights=weights, outputs="half")
        run = Run(policy, model=Repeating).warm_up()
        with hw.autocast(policy):
            run.loss()
            if is_captured:
                run.capture(new_graph)
            run.train(1, 1)
            run.loss()
            run.train(1)
            run.train(1, is_eager=True)
        return run

    assert_agree(train(True), train(False))


def test_a_weight_that_is_read_outside_its_model_is_current(new_graph):
    run = Run("bfloat16").warm_up()
    weight = run.model[0].weight
    with hw.autocast("bfloat16"):
        for _ in range(3):
            F.linear(run.x, weight)
            if run.graph is None:
                run.capture(new_graph)
            run.train(1)
            assert_same(F.linear(run.x, weight), F.linear(run.x, weight.detach().clone()))


def test_a_graph_casts_a_weight_once(new_graph):
    policy = hw.Policy("bfloat16", weights="master", outputs="half")
    run, twin = (Run(policy, model=Repeating).warm_up() for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run.capture(new_graph)
    assert len({t.untyped_storage() for t in saved if t.shape == (8, 8)}) == 1
    follow(run, twin, 1, 1)


@TWO_POLICIES
def test_a_step_keeps_no_node_and_a_captured_run_can_be_dropped(new_graph, policy):
    # A leaf's node belongs to the stream that it was made on, so an old one would spoil a capture.
    gc.disable()
    try:
        run = Run(policy).warm_up()
        weight = run.model[0].weight
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.metadata["is_old"] = True
        loss = run.loss()
        del node
        run.optimizer.backward(loss)
        run.optimizer.step()
        del loss
        assert not torch.autograd.graph.get_gradient_edge(weight).node.metadata
        run.capture(new_graph).train(1)
        state = weakref.ref(run.optimizer.state[weight]["exp_avg"])
        del run, weight
        assert state() is None
    finally:
        gc.enable()
