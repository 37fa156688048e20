"""Times a fused language model, ArcFace and sharded classes beside their peers, on two cores.

    python -m benchmarks.heads [model] [faces] [shards]

Peak memory is measured in a fresh process, and needs Linux.
"""

import argparse
import copy
import itertools
import math
import multiprocessing
import os
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional as F

import xploss
import xploss.torch
from benchmarks.large import check_agreement, resident
from benchmarks.timing import Ratio, Timing

CLASSES, ROUNDS = 49_152, 9


def training_step(loss, parameters):
    def step():
        value = loss()
        return value.detach(), *torch.autograd.grad(value, parameters)

    return step


def language_models(tokens=2048):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=CLASSES, num_attention_heads=4, **sizes)
    stock, ids = transformers.LlamaForCausalLM(config), torch.randint(CLASSES, (tokens // 512, 512))
    models = {
        "xploss": xploss.torch.fuse_head(copy.deepcopy(stock)),
        "with statistics": xploss.torch.fuse_head(copy.deepcopy(stock), statistics=True),
        "stock": stock,
    }
    steps = {
        name: training_step(lambda m=model: m(ids, labels=ids).loss, [*model.parameters()])
        for name, model in models.items()
    }
    body = stock.model
    return steps | {"no head": training_step(lambda: body(ids)[0].sum(), [*body.parameters()])}


def faces():
    from pytorch_metric_learning.losses import ArcFaceLoss

    torch.manual_seed(0)
    peer, labels = ArcFaceLoss(100_000, 128, math.degrees(0.5)), torch.randint(100_000, (2048,))
    x, weight = (
        torch.randn(2048, 128).requires_grad_(),
        peer.W.detach().T.contiguous().requires_grad_(),
    )
    return {
        "xploss": training_step(lambda: xploss.ArcFaceLoss()(x, weight, labels), [x, weight]),
        "pytorch-metric-learning": training_step(lambda: peer(x, labels), [x, peer.W]),
    }


def _peak(make, name):
    step = make()[name]
    step()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before


def peak(make, name):
    """The rise in resident memory during a step, in MB. Its gradients are part of that."""
    # Otherwise glibc keeps what the first step freed, and the second would seem to need none.
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return round(pool.submit(_peak, make, name).result() / 1e6)


def report(case, steps, show=print):
    ours = steps["xploss"]()
    for name, step in steps.items():
        check_agreement(name, ours[:2], step()[:2], 1e-3)
    # Each side runs once in each round, so that several ranks make the same calls.
    timings = {name: Timing([]) for name in steps}
    for _, (name, step) in itertools.product(range(ROUNDS), steps.items()):
        timings[name].seconds.append(timeit.timeit(step, number=1))
    for name, timing in timings.items():
        show(f"| {case} | {name} | {timing} | {Ratio.of(timing, timings['xploss'])} |")


def time_model():
    report("Llama, 2048 tokens", {k: x for k, x in language_models().items() if k != "no head"})
    for tokens in (2048, 4096):
        make = partial(language_models, tokens)
        peaks = {name: peak(make, name) for name in ("no head", "xploss", "stock")}
        print(f"| Llama, {tokens} tokens | peak in MB | {peaks} | |")


def time_faces():
    report("ArcFace, 2048 × 128 × 100000", steps := faces())
    print(f"| ArcFace | peak in MB | { {name: peak(faces, name) for name in steps} } | |")


def _on_rank(rank, store):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    logits, labels = torch.randn(2048, CLASSES), torch.randint(CLASSES, (2048,))
    logits = distribute_tensor(logits, init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_()

    def step(loss):
        with loss_parallel():
            return [x.to_local() for x in training_step(partial(loss, logits, labels), [logits])()]

    losses = {"xploss": xploss.CrossEntropyLoss(), "loss_parallel": F.cross_entropy}
    steps = {name: partial(step, loss) for name, loss in losses.items()}
    report(f"Cross-entropy, 2048 × {CLASSES} on two ranks", steps, str if rank else print)
    dist.destroy_process_group()


def time_shards():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (Path(folder, "store"),), 2)


def main():
    jobs = {"model": time_model, "faces": time_faces, "shards": time_shards}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(jobs)}; by default all")
    print("| Case | Side | Time | Over ours (quartiles) |\n|---|---|---|---|")
    for name in parser.parse_args().cases or jobs:
        jobs[name]()


if __name__ == "__main__":
    main()
