"""Fine-tune a pretrained ResNet-18 on Fashion-MNIST, under the head and under a Linear.

It needs `timm`, which downloads the weights. Both sides see the same batches, and each takes the
learning rate that is best for it on a validation split.
"""

import argparse
import copy
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from tqdm import trange

from ulr_array.datasets import load_dataset
from ulr_array.torch import ReducedHead

Pair = tuple[Tensor, Tensor]
RATES = (3e-4, 1e-3, 3e-3, 1e-2)


def fine_tune(body: nn.Module, head: nn.Module, train: Pair, rate: float, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(copy.deepcopy(body), copy.deepcopy(head)).train()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=f"{type(head).__name__} at {rate:g}", leave=False):
        rows = torch.randint(len(train[0]), (64,))
        images, labels = train[0][rows], train[1][rows]
        if isinstance(head, ReducedHead):
            loss = model[1](model[0](images), labels)
        else:
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def score(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    scores = torch.cat([model(chunk) for chunk in images.split(256)])
    right = scores.argmax(dim=1) == labels
    return float(nn.functional.cross_entropy(scores, labels)), float(right.float().mean())


def main(folder: Path, steps: int, rates: list[float]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = (
        (torch.tensor(x, device=device).view(-1, 1, 28, 28), torch.tensor(y, device=device))
        for x, y in load_dataset(folder)[:2]
    )
    train, validation = (
        (train[0][rows], train[1][rows]) for rows in (slice(2000, None), slice(2000))
    )
    body = timm.create_model(
        "hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0, in_chans=1
    )
    torch.manual_seed(0)
    for head in (nn.Linear(512, 10), ReducedHead(512, 10, loss="logistic")):
        models = {r: fine_tune(body.to(device), head.to(device), train, r, steps) for r in rates}
        _, rate = min((score(model, *validation), r) for r, model in models.items())
        loss, right = score(models[rate], *test)
        print(
            f"{type(head).__name__:12} rate {rate:<7g} test loss {loss:.3f}  accuracy {right:.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Fashion-MNIST's four IDX files")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    main(**vars(parser.parse_args()))
