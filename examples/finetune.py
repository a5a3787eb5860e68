"""Fine-tune distilgpt2 on a text file with the Transformers Trainer, in mixed precision.

    pip install 'halfwise[transformers]'
    python examples/finetune.py book.txt
    torchrun --nproc-per-node 2 examples/finetune.py book.txt

It is an ordinary Trainer script, apart from `prepare_trainer`.
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import halfwise as hw
from halfwise.integrations import prepare_trainer


def blocks(text: str, tokenizer, length: int) -> list[dict[str, torch.Tensor]]:
    """Cut a text into examples of `length` tokens. The model shifts the labels itself."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    rows = ids[: len(ids) - len(ids) % length].view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def finetune(text: str, policy: hw.Policy, options: argparse.Namespace) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    examples = blocks(text, tokenizer, options.length)
    if len(examples) < 2:
        raise SystemExit(f"{options.text} has under {2 * options.length} tokens. Lower --length.")
    held_out = min(math.ceil(len(examples) / 10), 64)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.length > getattr(model.config, "max_position_embeddings", math.inf):
        raise SystemExit(f"--length can be at most {model.config.max_position_embeddings}.")
    arguments = TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        logging_steps=max(options.steps // 10, 1),
        save_steps=100,
        save_total_limit=1,
        # Unless it is told to use the CPU, the Trainer does not join torchrun's CPU ranks.
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=examples[:-held_out],
        eval_dataset=examples[-held_out:],
    )
    prepare_trainer(trainer, policy)

    checkpoint = get_last_checkpoint(options.output) if options.resume else None
    if options.resume and checkpoint is None:
        raise SystemExit(f"{options.output} holds no checkpoint. Leave out --resume.")
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=checkpoint)
    after = trainer.evaluate()["eval_loss"]

    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output)
        print(f"Held-out perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} after.")
        print(f"The model is in {options.output}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file; its end is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="finetuned", help="a folder for the results")
    parser.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--weights", choices=["float32", "master", "stochastic"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in an example")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.length - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    weights = options.weights or ("float32" if options.dtype == "float32" else "master")
    try:
        policy = hw.Policy(options.dtype, weights=weights)
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    finetune(text, policy, options)


if __name__ == "__main__":
    main()
