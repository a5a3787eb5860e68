"""The precision plugin, in Lightning's own `Trainer`."""

import pickle

import lightning
import pytest
import torch
import torch.nn.functional as F
from frameworks import assert_follows, batches, every_policy, network, quiet_lightning, weights
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import halfwise as hw
from halfwise.integrations import LightningPrecision
from halfwise.training import LossScale

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer=lambda p: torch.optim.SGD(p, 0.5, momentum=0.9)):
        super().__init__()
        self.network, self.make_optimizer, self.types = network(), optimizer, []

    def training_step(self, batch):
        logits = self.network(batch[0])
        self.types.append(logits.dtype)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"}]


def loader(*args, **kwargs):
    return DataLoader(batches(*args, **kwargs), batch_size=None)


def fit(model, policy, data=None, path=None, **options):
    trainer = quiet_lightning(policy, **options)
    trainer.fit(model, data or loader(), ckpt_path=path)
    return trainer


@every_policy
@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_it_follows_float32_with_clipping_and_accumulation(policy, clipping):
    options = {"gradient_clip_algorithm": clipping, "accumulate_grad_batches": 2}
    options["gradient_clip_val"] = 0.3 if clipping == "norm" else 0.02
    ours, exact, policy = Classifier(), Classifier(), policy.replace(outputs="half")
    trainers = fit(ours, policy, **options), fit(exact, None, **options)
    assert ours.types == [policy.dtype] * 8
    assert_follows(ours, exact, Classifier(), policy)
    loss, exact_loss = (
        trainer.validate(model, loader(), verbose=False)[0]["loss"]
        for trainer, model in zip(trainers, (ours, exact), strict=True)
    )
    assert loss == pytest.approx(exact_loss, rel=0.02)


def test_a_float32_policy_gives_lightnings_bits():
    ours, exact = Classifier(), Classifier()
    fit(ours, "float32", gradient_clip_val=0.3)
    fit(exact, None, gradient_clip_val=0.3)
    assert torch.equal(weights(ours), weights(exact))


@every_policy
def test_a_bad_batch_changes_nothing(policy):
    ours, without = Classifier(), Classifier()
    trainer = fit(ours, policy, loader(4, bad=[1]), gradient_clip_val=0.3)
    good = DataLoader([b for i, b in enumerate(batches(4)) if i != 1], batch_size=None)
    fit(without, policy, good, gradient_clip_val=0.3)
    torch.testing.assert_close(ours.state_dict(), without.state_dict(), rtol=0, atol=0)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 3


def test_an_overflow_lowers_the_scale_and_runs_the_batch_once():
    model = Classifier()
    trainer = fit(model, "float16", loader(2), loss_scale=LossScale(initial=2.0**24))
    assert len(model.types) == 2
    assert trainer.optimizers[0].last_step.scale == 2.0**23
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 0
    assert torch.equal(weights(model), weights(Classifier()))


@every_policy
def test_resuming_is_exact(policy):
    whole, first, second = (Classifier(torch.optim.AdamW) for _ in range(3))
    scale = LossScale(initial=4.0, growth_interval=3)
    options = {"loss_scale": scale, "accumulate_grad_batches": 2}
    straight = fit(whole, policy, max_epochs=2, **options)
    fit(first, policy, **options).save_checkpoint("run.ckpt")
    resumed = fit(second, policy, path="run.ckpt", max_epochs=2, **options)
    assert torch.equal(weights(second), weights(whole))
    assert resumed.optimizers[0].last_step == straight.optimizers[0].last_step


def test_prediction_without_training_and_module_rules():
    policy = hw.Policy(
        "float16", weights="master", modules={"network.3": "float32"}, outputs="half"
    )
    model = Classifier()
    ours = torch.cat(quiet_lightning(policy).predict(model, loader()))
    exact = torch.cat(quiet_lightning(None).predict(Classifier(), loader()))
    assert (ours.dtype, model.network[0].weight.dtype) == (torch.float32, torch.float32)
    torch.testing.assert_close(ours, exact, atol=3e-3, rtol=0)
    fit(model, policy)
    assert model.types == [torch.float32] * 8


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch))
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()
            scheduler.step()

    def configure_optimizers(self):
        parts = self.network[:2], self.network[2:]
        optimizers = [torch.optim.SGD(part.parameters(), 0.5) for part in parts]
        return optimizers, [ExponentialLR(optimizer, 0.9) for optimizer in optimizers]


@every_policy
def test_manual_optimization_with_two_optimizers(policy):
    ours, exact = Manual(), Manual()
    trainer = fit(ours, policy, loader(5, bad=[4]))
    fit(exact, None, DataLoader(batches(5)[:4], batch_size=None))
    assert_follows(ours, exact, Manual(), policy)
    assert [config.scheduler.last_epoch for config in trainer.lr_scheduler_configs] == [4, 4]


def test_an_optimizer_that_needs_its_closure():
    model = Classifier(lambda parameters: torch.optim.LBFGS(parameters, max_iter=4))
    trainer = fit(model, hw.Policy("float16", weights="master"), loader(1))
    assert len(model.types) > 1
    assert trainer.optimizers[0].last_step.applied


def test_another_packages_optimizer_gets_the_users_closure():
    class Twice(torch.optim.SGD):
        def step(self, closure=None):
            closure()
            return super().step(closure)

    class Sharp(Manual):
        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(Classifier.training_step(self, batch))

            self.optimizers().step(closure)

        def configure_optimizers(self):
            return Twice(self.parameters(), 0.5)

    ours, exact, policy = Sharp(), Sharp(), hw.Policy("float16", weights="master")
    fit(ours, policy, loader(2))
    fit(exact, None, loader(2))
    assert len(ours.types) == 4
    assert_follows(ours, exact, Sharp(), policy)


def test_a_bad_batch_leaves_a_statistic_that_training_step_keeps():
    class Averaging(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8))

        def training_step(self, batch):
            self.mean.lerp_(batch[0].mean(0), 0.1)
            return super().training_step(batch)

    model = Averaging()
    fit(model, "bfloat16", loader(2, bad=[1]))
    torch.testing.assert_close(model.mean, 0.1 * batches(2)[0][0].mean(0))


@every_policy
@pytest.mark.parametrize("kind", [Classifier, Manual])
def test_optimizers_that_are_set_up_again_are_prepared(kind, policy):
    class SecondStage(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.strategy.setup_optimizers(trainer)

    ours, exact = kind(), kind()
    options = {"callbacks": SecondStage(), "max_epochs": 2}
    trainer = fit(ours, policy, loader(4, bad=[3]), loss_scale=LossScale(initial=64), **options)
    fit(exact, None, DataLoader(batches(4)[:3], batch_size=None), **options)
    assert_follows(ours, exact, kind(), policy)
    assert trainer.optimizers[0].last_step.reason.startswith("the loss is not finite")
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 3


def test_a_plateau_scheduler_and_the_rate_monitor():
    class Patient(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            scheduler = ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    monitor = LearningRateMonitor()
    trainer = quiet_lightning("float16", max_epochs=3, callbacks=monitor, logger=CSVLogger("."))
    trainer.fit(Patient(), loader(), loader())
    assert list(monitor.lrs.values()) == [[0.5, 0.5, 0.05]]


def test_an_overridden_backward_runs_or_is_refused():
    class Custom(Classifier):
        def backward(self, loss):
            self.types.append("backward")
            loss.backward()

    model = Custom()
    fit(model, hw.Policy(outputs="half"), loader(1))
    assert model.types == [torch.bfloat16, "backward"]
    with pytest.raises(hw.PrecisionError, match=r"Custom overrides backward.*on_after_backward"):
        fit(Custom(), "float16")


def test_lightnings_own_precision_is_refused():
    with pytest.raises(ValueError, match=r"both `precision=bf16-mixed`.*LightningPrecision"):
        quiet_lightning("float16", precision="bf16-mixed")


def test_the_plugin_pickles_for_spawned_processes():
    assert pickle.loads(pickle.dumps(LightningPrecision("fp16"))).policy == hw.Policy("float16")
