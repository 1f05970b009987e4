"""Stop a `Trainer` in a stream's second epoch, resume it, and compare it with an unbroken run."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from stateful_dataloader import ShardedStream
from stateful_dataloader.integrations.transformers import StatefulTrainer


def read(shard):
    for row in range(8):
        tokens = torch.arange(4) + 8 * shard + row
        yield {"input_ids": tokens, "labels": tokens}


def train(folder, steps, checkpoint=None):
    config = GPT2Config(vocab_size=64, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, batches = GPT2LMHeadModel(config), []
    model.transformer.wte.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].tolist()))
    arguments = TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True
    )
    trainer = StatefulTrainer(model, arguments, train_dataset=ShardedStream(read, range(4), shuffle=True))
    trainer.train(resume_from_checkpoint=checkpoint)
    return batches


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(folder, steps=20)
        before = train(folder, steps=11)
        after = train(folder, steps=20, checkpoint=f"{folder}/checkpoint-11")
    print(f"{len(before)} + {len(after)} batches, the same as the unbroken run: {before + after == unbroken}")
