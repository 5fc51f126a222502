"""A Hugging Face Trainer script that knows nothing of Raykiln. It teaches a tiny GPT-2 to count."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

[args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
rows = [{"input_ids": (ids := (start + torch.arange(16)) % 100), "labels": ids} for start in range(100)]
shape = GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = Trainer(GPT2LMHeadModel(shape), args, train_dataset=rows[:80], eval_dataset=rows[80:])
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
