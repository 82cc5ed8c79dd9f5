"""A ConvNet on scikit-learn's digits. The lines marked ULR replace a Linear and its loss."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ulr_array.torch import ReducedHead


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(256, 48), nn.ReLU()),
        )
        self.head = ReducedHead(48, 10, loss="logistic")  # ULR

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.head(self.body(images), labels)  # ULR: the loss with labels, scores without


def digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images and labels, for training and for testing."""
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(data.target)
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model.eval()(images).argmax(dim=1) == labels).float().mean())


def main(steps: int) -> float:
    torch.manual_seed(0)
    (images, labels), test = digits()
    model = ConvNet()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        rows = torch.randint(len(images), (128,))
        loss = model(images[rows], labels[rows])  # ULR
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    # Optional: the exact head for all the data, and then an ordinary network to deploy.
    model.head.refit([(model.body(images), labels)])
    return accuracy(nn.Sequential(model.body, model.head.to_linear()), *test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    print(f"Test accuracy: {main(parser.parse_args().steps):.1%}")
