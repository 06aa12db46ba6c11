"""Fine-tunes a causal language model on random tokens with Hugging Face's Trainer.

It takes Trainer's own flags too. --lora RANK trains adapters with PEFT in place of all weights.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

SEQUENCES = 4096


def main():
    parser = HfArgumentParser(TrainingArguments, description=__doc__)
    parser.add_argument("--model", required=True, help="a folder, or a name on the hub")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--seq", type=int, default=2048)
    training, args = parser.parse_args_into_dataclasses()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    tokens = torch.randint(model.config.vocab_size, (SEQUENCES, args.seq))
    if args.lora:
        adapters = LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, adapters)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model=model, args=training, train_dataset=data)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
