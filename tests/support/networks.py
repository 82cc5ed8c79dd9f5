"""A small torch model that ends in the head, and batches for it."""

import torch
from torch import nn

from tests.support.libraries import assert_close
from ulr_array.torch import ReducedHead


class Network(nn.Module):
    def __init__(self, loss="squared", dropout=0.0, **options):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(dropout))
        self.head = ReducedHead(6, 3, loss, **options)

    def forward(self, x, y=None, **options):
        return self.head(self.body(x), y, **options)


def batch(rows=32, dtype=torch.float32):
    x = torch.randn(rows, 4, dtype=dtype)
    return x, (x[:, :3] + torch.randn(rows, 3)).argmax(dim=1)


def warmed(*arguments, dtype=torch.float32, **options):
    model = Network(*arguments, **options).to(dtype)
    for _ in range(3):
        model(*batch(dtype=dtype))
    return model


def assert_tensors_close(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours.detach().cpu().double(), theirs.detach().cpu().double(), tolerance, 1e-3)


def assert_models_close(found, expected, tolerance=1e-5):
    """In their gradients, and in the head's state."""
    assert_tensors_close(*([p.grad for p in m.parameters()] for m in (found, expected)), tolerance)
    assert_tensors_close(found.buffers(), expected.buffers(), tolerance)
