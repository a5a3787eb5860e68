"""Teach SmolLM2-135M-Instruct to answer as in your examples, with LoRA, in mixed precision.

    pip install 'halfwise[transformers,examples]'
    python examples/lora.py answers.jsonl
    python examples/lora.py answers.jsonl --bits 4   # QLoRA, which needs bitsandbytes

Each line of the file is like {"prompt": "Who are you?", "completion": "A parrot."}.
It is an ordinary PEFT script, apart from `prepare_trainer`.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from halfwise.integrations import prepare_trainer


def read_pairs(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            match json.loads(line):
                case {"prompt": str(prompt), "completion": str(completion)}:
                    pairs.append((prompt, completion))
                case _:
                    raise ValueError('it needs a "prompt" and a "completion", both strings')
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if len(pairs) < 2:
        raise ValueError(f"{path} needs at least two examples: one is held out.")
    return pairs


def question(prompt: str, tokenizer) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def example(prompt: str, completion: str, tokenizer, length: int) -> dict[str, list[int]]:
    """Only the answer's tokens count in the loss."""
    asked = question(prompt, tokenizer)
    if len(asked) >= length:
        raise SystemExit(f"A prompt has {len(asked)} tokens, which leaves none. Raise --length.")
    answer = [*tokenizer.encode(completion, add_special_tokens=False), tokenizer.eos_token_id]
    ids, labels = asked + answer, [-100] * len(asked) + answer
    return {"input_ids": ids[:length], "labels": labels[:length]}


def load(options: argparse.Namespace):
    """Return the frozen model, in bfloat16 or fewer bits, with float32 adapters on it."""
    settings = {}
    if options.bits != 16:
        settings["device_map"] = "cuda" if torch.cuda.is_available() else "cpu"
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=options.bits == 4,
            load_in_8bit=options.bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, **settings)
    adapters = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=options.rank,
        lora_alpha=2 * options.rank,
        use_dora=options.dora,
    )
    return get_peft_model(base, adapters)


def finetune(pairs: list[tuple[str, str]], options: argparse.Namespace) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = [example(*pair, tokenizer, options.length) for pair in pairs]
    held_out = min(math.ceil(len(examples) / 10), 64)

    model = load(options)
    arguments = TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        logging_steps=max(options.steps // 10, 1),
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[:-held_out],
        eval_dataset=examples[-held_out:],
    )
    prepare_trainer(trainer, "bfloat16")

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    prompt = pairs[-1][0]
    ids = torch.tensor([question(prompt, tokenizer)], device=model.device)
    answer = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32)
    print(f"> {prompt}\n{tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True)}")
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")
    print(f"The adapters are in {options.output}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("examples", type=Path, help="JSON lines; the last tenth is held out")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--output", default="adapters", help="a folder for the results")
    parser.add_argument("--bits", type=int, default=16, choices=[4, 8, 16], help="of the base")
    parser.add_argument("--dora", action="store_true", help="use DoRA in place of LoRA")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in an example")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.rank) < 1:
        parser.error("--steps, --batch-size and --rank must be at least 1")
    try:
        pairs = read_pairs(options.examples)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    finetune(pairs, options)


if __name__ == "__main__":
    main()
