"""QLoRA with TRL. Recomputation is the one callback in ``main``; TRL's defaults stay as they are.

pip install ".[transformers]" trl peft bitsandbytes
python examples/finetune_trl_qlora.py --steps 20 --memory-budget 3GiB
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from recomp_plugin import SelectiveRecomputeCallback


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a 4-bit language model with TRL.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--memory-budget", help="such as 3GiB or 80%%")
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    quantised = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, quantization_config=quantised, device_map=0 if has_gpu else "cpu"
    )
    settings = SFTConfig(
        "qlora",
        max_steps=args.steps,
        max_length=args.seq_len,
        per_device_train_batch_size=2,
        logging_steps=1,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        save_strategy="no",
    )
    SFTTrainer(
        model,
        settings,
        # Python's language reference, which ships with CPython.
        train_dataset=Dataset.from_dict({"text": list(topics.values())}),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
        callbacks=[SelectiveRecomputeCallback(memory_budget=args.memory_budget)],
    ).train()


if __name__ == "__main__":
    main()
