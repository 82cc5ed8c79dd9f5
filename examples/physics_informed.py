"""Solve −Δu = f on the unit square, with u = 0 on its edge.

The equation is linear, so for u = φ(x)·w every condition is a row that is linear in w: −Δφ inside,
and φ on the edge. The rows are stacked and w is solved for. A bias would be added to rows of both
kinds, so there is none.
"""

import argparse

import torch
from torch import Tensor, nn

from ulr_array.torch import ReducedHead

WIDTH, EDGE_WEIGHT = 32, 30.0


def solution(x: Tensor) -> Tensor:
    return torch.sin(torch.pi * x[:, 0]) * torch.sin(2 * torch.pi * x[:, 1])


def conditions(network: nn.Module, count: int) -> tuple[Tensor, Tensor]:
    inside, edge = torch.rand(count, 2), torch.rand(count // 2, 2)
    across = torch.arange(len(edge)) % 2 == torch.arange(2)[:, None]
    edge = torch.where(across.T, edge.round(), edge)
    hessians = torch.vmap(torch.func.jacfwd(torch.func.jacfwd(network)))(inside)
    rows = torch.cat([-hessians.diagonal(dim1=2, dim2=3).sum(2), EDGE_WEIGHT * network(edge)])
    return rows, torch.cat([5 * torch.pi**2 * solution(inside), torch.zeros(len(edge))])


def main(steps: int) -> float:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    head = ReducedHead(WIDTH, 1, loss="squared", intercept=False)
    optimizer = torch.optim.Adam(network.parameters(), 2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        head(*conditions(network, 192)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        head.refit([conditions(network, 2048)])
        x = torch.rand(4096, 2)
        return float((head(network(x))[:, 0] - solution(x)).norm() / solution(x).norm())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    print(f"Relative error: {main(parser.parse_args().steps):.1e}")
