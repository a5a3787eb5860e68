"""What the tests of the integrations share."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import halfwise as hw
from halfwise.kernels import _observe
from halfwise.training import float32_state_dict

VOCABULARY = 97

every_policy = pytest.mark.parametrize(
    "policy",
    [
        hw.Policy("float16"),
        hw.Policy("float16", weights="master"),
        hw.Policy("bfloat16"),
        hw.Policy("bfloat16", weights="master"),
        hw.Policy("bfloat16", weights="stochastic"),
    ],
    ids=lambda policy: f"{str(policy.dtype)[6:]}-{policy.weights}",
)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4))


def batches(count=8, bad=()):
    """Return batches for `network`. Those at the positions in `bad` hold a NaN."""
    x = torch.randn(count, 16, 8, generator=torch.Generator().manual_seed(1))
    y = x[..., :4].argmax(-1)
    x[list(bad), 0, 0] = torch.nan
    return list(zip(x, y, strict=True))


def language_model(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 88}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes | counts | changes)).eval()


def examples():
    """Rows that count upwards, with unequal numbers of labels so that their weighting shows."""
    ids = (torch.arange(24)[:, None] + torch.arange(11)) % VOCABULARY
    labels = ids.masked_fill(torch.arange(11) < torch.arange(24)[:, None] % 9, -100)
    return [{"input_ids": i, "labels": label} for i, label in zip(ids, labels, strict=True)]


def trainer_for(policy, model=None, loss_scale="auto", given=None, kind=None, **options):
    from transformers import Trainer, TrainingArguments

    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
    }
    arguments = TrainingArguments("run", report_to="none", disable_tqdm=True, **defaults | options)
    given = given or {}
    model = None if "model_init" in given else model or language_model()
    kind = kind or Trainer
    trainer = kind(model, arguments, train_dataset=examples(), eval_dataset=examples(), **given)
    if policy:
        hw.integrations.prepare_trainer(trainer, policy, loss_scale=loss_scale)
    return trainer


def sharp_llama(kind="ForCausalLM", **changes):
    """Its weights are large, so that any difference in arithmetic shows in its results."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
    return getattr(transformers, f"Llama{kind}")(transformers.LlamaConfig(**sizes | changes))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def trl_data(name):
    import datasets

    def say(step):
        return "".join(f" w{2 + i * step % 30}" for i in range(12)) + " w1"

    def row(i):
        pair = {"prompt": f"w3 w{4 + i}", "chosen": say(7 + i), "rejected": say(11 + i)}
        one = {"prompt": pair["prompt"], "completion": say(7 + i)}
        rows = {"DPO": pair, "Reward": pair, "SFT": one, "KTO": {**one, "label": i % 2 == 0}}
        return rows.get(name, {"prompt": pair["prompt"]})

    return datasets.Dataset.from_list([*map(row, range(4))])


def trl_trainer(name, policy, model=None, given=None, **options):
    """Return one of TRL's trainers with its default settings, which include `bf16=True`."""
    import trl

    defaults = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = getattr(trl, f"{name}Config")(
        "run", use_cpu=True, report_to="none", **defaults | options
    )
    data = trl_data(name)
    given = {"train_dataset": data, "eval_dataset": data, **(given or {})}
    trainer = getattr(trl, f"{name}Trainer")(
        model=model or sharp_llama(), args=arguments, processing_class=tokenizer(), **given
    )
    return hw.integrations.prepare_trainer(trainer, policy) if policy else trainer


def quiet_lightning(policy, loss_scale="auto", **options):
    import lightning

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    plugin = policy and hw.integrations.LightningPrecision(policy, loss_scale=loss_scale)
    options = {"max_epochs": 1, "accelerator": "cpu", **quiet, **options}
    return lightning.Trainer(plugins=plugin, **options)


def weights(model):
    """Return every parameter's exact value, in one vector."""
    state = float32_state_dict(model)
    return torch.cat([state[name].flatten().cpu() for name, _ in model.named_parameters()])


def assert_follows(model, reference, start, policy):
    """The model has moved from `start` as the float32 run did, and in the policy's types."""
    ours, exact = weights(model), weights(reference)
    error = (ours - exact).norm() / (exact - weights(start)).norm()
    bound = 0.2 if policy.weights == "stochastic" else 8 * torch.finfo(policy.dtype).eps
    assert 0 < error < bound
    is_narrow = policy.weights == "stochastic" and any(model.children())
    assert next(model.parameters()).dtype == (torch.bfloat16 if is_narrow else torch.float32)


class Record(TorchDispatchMode):
    """Notes the kernels that run, and the size of every float32 tensor that an op returns."""

    def __init__(self):
        super().__init__()
        self.kernels, self.float32_sizes = [], set()

    def __enter__(self):
        _observe.observers.append(self._kernel)
        return super().__enter__()

    def __exit__(self, *exception):
        _observe.observers.remove(self._kernel)
        return super().__exit__(*exception)

    def _kernel(self, kernel, args, kwargs):
        self.kernels.append(kernel.__name__)
        return kernel(*args, **kwargs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.float32_sizes.add(result.numel())
        return result
