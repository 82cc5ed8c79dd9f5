"""Learn features on which five points are enough to fit any sine wave.

Each task's head is solved on its support set and scored on its query set. The head does not
minimise that score, so the gradient has to pass through the solve, which `solve_head` allows.
"""

import argparse

import torch
from torch import Tensor, nn

from ulr_array.torch import solve_head

SHOTS, QUERIES = 5, 15


def query_error(network: nn.Module, log_ridge: Tensor, tasks: int) -> Tensor:
    x = 10 * torch.rand(tasks, SHOTS + QUERIES, 1) - 5
    amplitude, phase = 5 * torch.rand(tasks, 1, 1), torch.pi * torch.rand(tasks, 1, 1)
    z, y = network(x), amplitude * torch.sin(x + phase)
    heads = solve_head(z[:, :SHOTS], y[:, :SHOTS], ridge=log_ridge.exp(), task_axes=1)
    return nn.functional.mse_loss(heads.predict(z[:, SHOTS:]), y[:, SHOTS:])


def main(steps: int) -> float:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 16))
    log_ridge = nn.Parameter(torch.tensor(-4.0))
    optimizer = torch.optim.Adam([*network.parameters(), log_ridge], 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        query_error(network, log_ridge, tasks=32).backward()
        optimizer.step()
    with torch.no_grad():
        return float(query_error(network, log_ridge, tasks=1000))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    print(f"Query error on new tasks: {main(parser.parse_args().steps):.3f} (zero scores 4.2)")
