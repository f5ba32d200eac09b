"""A small BERT under Hugging Face's Trainer, on sequences of tokens that differ in length.

For several processes, run it with `torchrun --nproc-per-node 2`.
"""

import argparse
import tempfile

import h5py
import numpy as np
import transformers

from tensorgen import Field, Loader, Samples, get_device

TOKENS, CLASSES, LONGEST = 32, 3, 64


def stand_ins(folder):
    """In place of your file. The class says which of three motifs lies somewhere in the sequence. Token 0 pads."""
    rng, path = np.random.default_rng(0), f"{folder}/sequences.h5"
    labels = rng.integers(CLASSES, size=1000)
    with h5py.File(path, "w") as file:
        file["label"] = labels
        rows = file.create_dataset("tokens", labels.shape, h5py.vlen_dtype("int32"))
        for number, label in enumerate(labels):
            tokens = rng.integers(1 + CLASSES, TOKENS, size=rng.integers(8, LONGEST))
            start = rng.integers(len(tokens) - 3)
            tokens[start : start + 4] = 1 + label
            rows[number] = tokens
    return path


class LoaderTrainer(transformers.Trainer):
    """A Trainer whose datasets are already batches."""

    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset=None):
        return self.eval_dataset if eval_dataset is None else eval_dataset


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(axis=1) == result.label_ids).mean()}


def main(path, folder, workers, device):
    # This forms the process group, if there is one, so it comes before the loaders.
    arguments = transformers.TrainingArguments(
        f"{folder}/checkpoints",
        num_train_epochs=5,
        learning_rate=5e-3,
        use_cpu=get_device("torch", device).kind == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=TOKENS, max_position_embeddings=LONGEST, num_labels=CLASSES, **sizes)
    )

    # The keys are the model's arguments. Each batch is padded to its own longest sequence.
    tokens = Field("tokens", shape=(None,))
    inputs = {"input_ids": tokens, "attention_mask": tokens.mask()}
    train, valid = Samples(path, inputs, {"labels": "label"}, num_workers=0).split([0.8, 0.2])
    with (
        Loader(train, bucket_by=tokens.lengths(), rank="auto", seed=0, num_workers=workers) as training,
        Loader(valid, shuffle=False, rank="auto", seed=0, num_workers=0) as validation,
    ):
        trainer = LoaderTrainer(
            model,
            arguments,
            train_dataset=training.to_torch(arguments.device, as_dict=True),
            eval_dataset=validation.to_torch(arguments.device, as_dict=True),
            compute_metrics=accuracy,
        )
        trainer.train()
        print(f"accuracy {trainer.evaluate()['eval_accuracy']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    with tempfile.TemporaryDirectory() as folder:
        main(stand_ins(folder), folder, **vars(parser.parse_args()))
