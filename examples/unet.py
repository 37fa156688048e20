"""Trains a small U-Net on generated masks, once with MONAI's DiceCELoss and once with xploss's.

Both runs start from the same weights and see the same batches. Each is judged on other pictures.
"""

import argparse
import time

import monai
import torch

import xploss.torch

CLASSES = ("background", "disc", "square", "ring")


def pictures(count, side, seed):
    """Noisy pictures with one shape of each class, and their labels. Only the shape tells which."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high):
        return low + (high - low) * torch.rand(count, 1, 1, 1, generator=generator)

    line = torch.linspace(0, 1, side)
    labels = torch.zeros(count, 1, side, side, dtype=torch.long)
    for label, shape in enumerate(CLASSES[1:], 1):
        x, y, radius = (
            line - uniform(0.15, 0.85),
            line[:, None] - uniform(0.15, 0.85),
            uniform(0.1, 0.17),
        )
        distance = torch.maximum(x.abs(), y.abs()) if shape == "square" else torch.hypot(x, y)
        hole = radius / 2 if shape == "ring" else 0
        labels[(hole <= distance) & (distance < radius)] = label
    return (labels > 0) + 0.2 * torch.randn(labels.shape, generator=generator), labels


def train(criterion, steps, side):
    """The model, its loss at each step, and the seconds that a step took."""
    torch.manual_seed(0)
    model = monai.networks.nets.UNet(2, 1, len(CLASSES), (16, 24, 32), (2, 2), num_res_units=2)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    history, seconds = [], []
    for step in range(steps):
        images, labels = pictures(16, side, seed=1 + step)
        start = time.perf_counter()
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        seconds.append(time.perf_counter() - start)
        history.append(loss.item())
    return model, history, torch.tensor(seconds).median().item()


@torch.no_grad()
def held_out_dice(model, side):
    """The Dice coefficient of each shape, on pictures that training never drew."""
    images, labels = pictures(256, side, seed=0)
    predicted = model.eval()(images).argmax(1, keepdim=True)
    masks = (monai.networks.one_hot(x, len(CLASSES)) for x in (predicted, labels))
    return monai.metrics.compute_dice(*masks, include_background=False).nanmean(0).tolist()


def compare(steps, side):
    """For each library, its losses in training, its held-out scores and its time per step."""
    criteria = {
        "MONAI": monai.losses.DiceCELoss(softmax=True, to_onehot_y=True),
        "xploss": xploss.torch.DiceCELoss(),
    }
    for name, criterion in criteria.items():
        model, history, seconds = train(criterion, steps, side)
        yield name, history, held_out_dice(model, side), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--side", type=int, default=32, help="of a picture, in pixels")
    options = parser.parse_args()
    print(f"| Loss | First loss | Last loss | Held-out Dice: {' | '.join(CLASSES[1:])} | Step |")
    print("|---" * 7 + "|")
    for name, history, scores, seconds in compare(options.steps, options.side):
        figures = " | ".join(f"{x:.3f}" for x in (history[0], history[-1], *scores))
        print(f"| {name} | {figures} | {seconds * 1e3:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
