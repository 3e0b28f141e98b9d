"""Fine-tunes a language model with TRL and LoRA. Kill any of its workers while it runs.

pip install trl peft
ringmend run -n 3 --on-failure continue --respawn 3 -- python examples/trl_lora.py

Without --data it learns from the Python language reference, which comes with Python.
"""

# mypy: disable-error-code=import-not-found
import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from ringmend.trl import SFTTrainer, elastic


def load_data(path: str | None) -> Dataset:
    if path:
        return Dataset.from_json(path)
    paragraphs = (x for page in topics.values() for x in page.split("\n\n"))
    return Dataset.from_dict({"text": [" ".join(x.split()) for x in paragraphs if len(x) > 200]})


@elastic
def train(args: argparse.Namespace, data: Dataset) -> None:
    has_gpu = torch.cuda.is_available()
    config = SFTConfig(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        max_length=args.length,
        learning_rate=5e-4,
        logging_steps=5,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        gradient_checkpointing=False,
    )
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(args.model, args=config, train_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()  # Inside the function, so that it is saved even if rank 0 is lost.


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a causal language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--data", help='JSON Lines, with "text" or with "prompt" and "completion"')
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2, help="sequences, on each rank")
    parser.add_argument("--length", type=int, default=64, help="most tokens in a sequence")
    parser.add_argument("--output", default="lora-adapter", help="a folder for the result")
    args = parser.parse_args()
    train(args, load_data(args.data))


if __name__ == "__main__":
    main()
