"""Fine-tunes distilgpt2 with transformers' Trainer: once as it is, and once with `fuse_head`.

It prints each run's losses, step time and peak memory, and fails if the losses differ. The text is
Python's own language reference, so only the model is downloaded.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import xploss.torch

MODEL = "distilbert/distilgpt2"
LENGTH, BATCH, ACCUMULATION, HELD_OUT = 192, 8, 2, 4


def passages(tokenizer):
    """Some are short and so padded, which makes the batches differ in their numbers of tokens."""
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
    tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(
        texts, truncation=True, max_length=LENGTH, padding="max_length", return_tensors="pt"
    )
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
        for ids, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *arguments, **keywords):
        self._start = time.perf_counter()

    def on_log(self, *arguments, logs, **keywords):  # the logged loss has waited for a GPU
        if "loss" in logs:
            self.seconds.append(time.perf_counter() - self._start)


def peak_bytes():
    """The most memory that this process has held, on the GPU if there is one."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        import psutil  # which accelerate installs

        return psutil.Process().memory_info().peak_wset
    import resource

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident * (1 if sys.platform == "darwin" else 1024)


def train(with_head, steps):
    """The loss of each step and then on held-out text, the seconds per step, and the peak bytes."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    if with_head:
        xploss.torch.fuse_head(model)
    data, stopwatch = passages(transformers.AutoTokenizer.from_pretrained(MODEL)), Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            logging_steps=1,
            prediction_loss_only=True,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=data[HELD_OUT:], callbacks=[stopwatch]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        losses.append(trainer.evaluate(data[:HELD_OUT])["eval_loss"])
    peak = peak_bytes()
    return losses, statistics.median(stopwatch.seconds), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=3)
    steps, results = parser.parse_args().steps, {}
    for name in ("stock", "fused"):  # each in a fresh process, for a peak of its own
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(train, name != "stock", steps).result()

    print("| Model | Loss of each step | Held-out loss | Step | Peak memory |\n" + "|---" * 5 + "|")
    for name, ((*losses, held_out), seconds, peak) in results.items():
        shown = ", ".join(f"{loss:.5f}" for loss in losses)
        print(f"| {name} | {shown} | {held_out:.5f} | {seconds:.1f} s | {peak / 1e9:.2f} GB |")
    np.testing.assert_allclose(results["fused"][0], results["stock"][0], rtol=1e-4)


if __name__ == "__main__":
    main()
