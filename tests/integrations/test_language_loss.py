"""A prepared Transformers model, called with `labels=`, runs the cross-entropy kernel."""

import copy
import pickle

import pytest
import torch
import transformers
from frameworks import VOCABULARY, Record, language_model
from transformers.loss.loss_utils import LOSS_MAPPING

import halfwise as hw

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 0)
MODELS = {
    "gpt2": language_model,
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "modernbert": lambda: transformers.ModernBertForMaskedLM(
        transformers.ModernBertConfig(**SIZES, **TOKENS)
    ),
}
# These hand their logits straight to `CrossEntropyLoss`.
PLAIN_MODELS = {
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        )
    ),
}
# These cap, scale or add to their logits.
OTHER_HEADS = {
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SIZES, num_key_value_heads=1, final_logit_softcapping=0.1)
    ),
    "cohere": lambda: transformers.CohereForCausalLM(transformers.CohereConfig(**SIZES, **TOKENS)),
    "bart": lambda: transformers.BartForConditionalGeneration(
        transformers.BartConfig(
            vocab_size=VOCABULARY, d_model=16, encoder_layers=1, decoder_layers=1
        )
    ),
}
KERNELS = {"cross_entropy_forward", "cross_entropy_backward"}


def tokens():
    ids = torch.randint(VOCABULARY, (3, 11))
    return ids, ids.masked_fill(ids % 5 == 0, -100)


@pytest.mark.parametrize("name", MODELS | PLAIN_MODELS)
def test_the_kernel_runs_and_the_logits_are_never_float32(name, half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "stock")  # A widened product is float32 inside.
    policy = hw.Policy(half, outputs="half")  # As for a vocabulary of real size.
    model, (ids, labels) = hw.prepare((MODELS | PLAIN_MODELS)[name](), policy=policy), tokens()

    def record():
        with Record() as seen:
            with hw.autocast(half):
                loss = model(ids, labels=labels).loss
            loss.backward()
        return KERNELS & set(seen.kernels), ids.numel() * VOCABULARY in seen.float32_sizes

    assert record() == (KERNELS, False)
    if name in MODELS:
        del model._loss_function
        assert record() == (set(), True)


every_option = pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": torch.arange(33).view(3, 11)},
        {"shift_labels": torch.arange(33).view(3, 11), "ignore_index": 3},
    ],
    ids=lambda options: "-".join(options),
)


def assert_only_the_logits_go(model, **options):
    ids, labels = tokens()

    def run(outputs):
        prepared = hw.prepare(copy.deepcopy(model).eval(), policy=hw.Policy(outputs=outputs))
        output = prepared(ids, labels=labels, **options)
        output.loss.backward()
        grads = [w.grad.flatten() for w in prepared.parameters() if w.grad is not None]
        return output, torch.cat(grads)

    (ours, grad), (wanted, wanted_grad) = run("loss"), run("float32")
    assert ours.logits is None
    assert set(wanted) - set(ours) == {"logits"}
    torch.testing.assert_close(ours.loss, wanted.loss, rtol=1e-5, atol=0)
    assert (grad - wanted_grad).norm() < 2**-7 * wanted_grad.norm()


@pytest.mark.parametrize("name", MODELS | PLAIN_MODELS | OTHER_HEADS)
def test_a_loss_without_logits(name):
    assert_only_the_logits_go((MODELS | PLAIN_MODELS | OTHER_HEADS)[name]())


@every_option
def test_a_loss_without_logits_takes_the_options_of_transformers(options):
    assert_only_the_logits_go(language_model(), **options)


@every_option
def test_the_value_and_gradient_are_those_of_transformers(options, half):
    model, (ids, labels) = (
        hw.prepare(language_model(), policy=hw.Policy(half, outputs="half")),
        tokens(),
    )
    with hw.autocast(half):
        output = model(ids, labels=labels, **options)
    stock = LOSS_MAPPING["ForCausalLM"](output.logits, labels, VOCABULARY, **options)
    torch.testing.assert_close(output.loss, stock, rtol=1e-6, atol=0)
    ours, theirs = (torch.autograd.grad(1024 * x, output.logits)[0] for x in (output.loss, stock))
    torch.testing.assert_close(ours, theirs, rtol=torch.finfo(half).eps, atol=0)


def test_strided_logits_by_keyword_and_outside_a_policy(half):
    model, (_, labels) = hw.prepare(language_model(), policy=half), tokens()
    logits = torch.randn(3, 12, VOCABULARY).to(half)[:, 1:]
    given = {"logits": logits, "labels": labels, "vocab_size": VOCABULARY}
    stock = LOSS_MAPPING["ForCausalLM"](**given)
    assert torch.equal(model.loss_function(**given), stock)
    with Record() as seen, hw.autocast(half):
        torch.testing.assert_close(model.loss_function(**given), stock)
    assert "cross_entropy_forward" in seen.kernels


def test_a_float32_policy_keeps_its_bits():
    ids, labels = tokens()
    ours = hw.prepare(language_model(), policy="float32")(ids, labels=labels).loss
    assert torch.equal(ours, language_model()(ids, labels=labels).loss)


def test_other_models_and_custom_losses_are_left_alone():
    before, custom = dict(LOSS_MAPPING), language_model()
    custom.loss_function = own = lambda logits, labels, **_: logits.float().mean()
    hw.prepare(language_model())
    assert hw.prepare(custom).loss_function is own
    assert language_model().loss_function is before["ForCausalLM"]
    assert before == LOSS_MAPPING


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_the_kernel(clone):
    model, (ids, labels) = (
        clone(hw.prepare(language_model(), policy=hw.Policy(outputs="half"))),
        tokens(),
    )
    with Record() as seen:
        model(ids, labels=labels)
    assert "cross_entropy_forward" in seen.kernels
