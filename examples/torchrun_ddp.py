"""The ConvNet on several ranks, with one head for all their rows.

torchrun --nproc-per-node 2 -m examples.torchrun_ddp
"""

import argparse
import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from examples.torch_convnet import ConvNet, accuracy, digits


def main(steps: int) -> float:
    rank, ranks, device = distributed.get_rank(), distributed.get_world_size(), torch.device("cpu")
    if distributed.get_backend() == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    torch.manual_seed(rank)
    train, test = digits()
    images, labels = (x[rank::ranks].to(device) for x in train)
    model = ConvNet().to(device)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(wrapped.parameters(), 3e-3)
    for _ in range(steps):
        rows = torch.randint(len(images), (64,))
        loss = wrapped(images[rows], labels[rows])  # the same on every rank
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.head.refit([(model.body(images), labels)])  # over every rank's share
    return accuracy(model.cpu(), *test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    distributed.init_process_group("nccl" if has_gpu_each else "gloo")
    score = main(parser.parse_args().steps)
    if distributed.get_rank() == 0:
        print(f"Test accuracy: {score:.1%}")
    distributed.destroy_process_group()
