"""TRL's `SFTTrainer` under `StatefulTrainer`, with a small GPT-2 and a tokenizer that is made here."""

import gc
import inspect
import json
import warnings

import pytest
import torch

from stateful_dataloader import ResumeWarning, ShardedStream
from stateful_dataloader.streams import JsonLines
from tests.integrations import support

datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")

from stateful_dataloader.integrations.transformers import StatefulTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The dataset's own state is not used")

ROWS = [{"text": " ".join(f"w{number}" for _ in range(2 + number % 3))} for number in range(18)]


class Trainer(StatefulTrainer, trl.SFTTrainer):
    def training_step(self, model, inputs, *arguments):
        self.seen.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *arguments)


@pytest.fixture(autouse=True)
def cheap_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def make_tokenizer():
    words = ["<eos>", "<pad>", *(f"w{number}" for number in range(len(ROWS)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>", model_input_names=names
    )


def table(folder):
    return datasets.Dataset.from_list(ROWS), {}


def shuffled_stream(folder):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(3).shuffle(seed=0, buffer_size=4), {}


def sharded_stream(folder):
    """The way that the docs recommend."""
    tokenizer = make_tokenizer()
    files = [folder / f"{shard}.jsonl" for shard in range(3)]
    for shard, file in enumerate(files):
        file.write_text("\n".join(map(json.dumps, ROWS[shard::3])))

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    options = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False, "collate": collate}
    return ShardedStream(JsonLines, files, shuffle=True, buffer_size=4), options


def train(make_dataset, folder, checkpoint=None):
    dataset, options = make_dataset(folder)
    collate = options.pop("collate", None)
    options |= support.accepted(trl.SFTConfig, bf16=False, gradient_checkpointing=False, dataset_text_field="text")
    options |= support.accepted(trl.SFTConfig, max_length=8, max_seq_length=8, activation_checkpointing=False)
    arguments = trl.SFTConfig(
        str(folder / ("resumed" if checkpoint else "unbroken")),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=8,
        save_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    torch.manual_seed(bool(checkpoint))
    config = transformers.GPT2Config(vocab_size=len(ROWS) + 2, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    first = datasets.Dataset.from_list(ROWS[:1]) if collate else dataset  # SFTTrainer takes only these.
    trainer = Trainer(
        model, args=arguments, data_collator=collate, train_dataset=first, processing_class=make_tokenizer()
    )
    if collate:
        trainer.train_dataset = dataset
    trainer.seen = []
    trainer.train(checkpoint and str(checkpoint))
    return trainer.seen, support.weights_of(model)


@pytest.mark.parametrize("make_dataset", [table, shuffled_stream, sharded_stream])
def test_resume_equals_the_unbroken_run(make_dataset, tmp_path):
    seen, weights = train(make_dataset, tmp_path)
    assert sorted(row[0] for batch in seen[:9] for row in batch) == list(range(2, len(ROWS) + 2))
    for step in (2, 6):
        rest, resumed_weights = train(make_dataset, tmp_path, tmp_path / "unbroken" / f"checkpoint-{step}")
        assert 0 < len(rest) < len(seen) and rest == seen[-len(rest) :]
        assert resumed_weights == weights


def test_a_checkpoint_between_two_uses_of_a_rollout_warns_and_any_other_is_exact(tmp_path):
    if not hasattr(trl, "GRPOTrainer"):
        pytest.skip("this TRL has no GRPO")
    sizes = {"vocab_size": len(ROWS) + 2, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    class Rollouts(StatefulTrainer, trl.GRPOTrainer):
        pass

    def grpo(save_steps, checkpoint=None):
        options = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 4, "learning_rate": 0.01}
        options |= {"per_device_train_batch_size": 4, "use_cpu": True, "bf16": False, "report_to": "none"}
        trainer = Rollouts(
            transformers.GPT2LMHeadModel.from_pretrained(tmp_path),
            lambda completions, **_: [float(len(text)) for text in completions],
            trl.GRPOConfig(str(tmp_path), max_steps=4, save_steps=save_steps, **options),
            train_dataset=datasets.Dataset.from_dict({"prompt": [f"w{number}" for number in range(8)]}),
            processing_class=make_tokenizer(),
        )
        trainer.train(checkpoint)
        return support.weights_of(trainer.model)

    if "_get_dataloader" not in inspect.getsource(trl.GRPOTrainer.get_train_dataloader):  # It builds torch's loader.
        with pytest.raises(TypeError, match="whose state cannot be saved"):
            grpo(2)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        assert grpo(2) == grpo(2, str(tmp_path / "checkpoint-2"))
    with pytest.warns(ResumeWarning, match="present rollout.*a multiple of 2"):
        grpo(3)
