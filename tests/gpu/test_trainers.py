"""The integrations, which move the model to the GPU themselves, each at its own moment."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from frameworks import (
    assert_follows,
    batches,
    every_policy,
    language_model,
    network,
    quiet_lightning,
    trainer_for,
)

from halfwise.integrations import prepare_accelerator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def with_trainer(policy):
    options = {"optim": "sgd", "learning_rate": 0.5, "dataloader_pin_memory": False}
    trainer = trainer_for(policy, use_cpu=False, **options)
    trainer.args._n_gpu = 1  # With more, it would use DataParallel.
    trainer.train()
    return trainer.model


def with_accelerate(policy):
    accelerator, model = Accelerator(), network()
    if policy:
        prepare_accelerator(accelerator, policy)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.2))
    for x, y in batches():
        accelerator.backward(F.cross_entropy(model(x.cuda()), y.cuda()))
        accelerator.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_lightning(policy):
    import lightning

    class Classifier(lightning.LightningModule):
        def training_step(self, batch):
            assert batch[0].is_cuda
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    module = Classifier()
    module.network = network()
    trainer = quiet_lightning(policy, accelerator="cuda", devices=1, gradient_clip_val=0.3)
    trainer.fit(module, torch.utils.data.DataLoader(batches(), batch_size=None))
    return module.network.cuda()  # Lightning ends by moving it to the CPU.


@every_policy
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("train", "start"),
    [(with_trainer, language_model), (with_accelerate, network), (with_lightning, network)],
)
def test_it_follows_float32(train, start, policy):
    model = train(policy)
    assert next(model.parameters()).is_cuda
    assert_follows(model, train(None), start(), policy)
