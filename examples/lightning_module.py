"""The ConvNet as a Lightning module, in mixed precision. Checkpoints hold the head's state."""

import argparse

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from examples.torch_convnet import ConvNet, accuracy, digits


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = ConvNet()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        # In eval mode the head is only scored, so validation data never reaches it.
        self.log("validation_loss", self.model(*batch), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main(steps: int) -> float:
    lightning.seed_everything(0, verbose=False)
    (train, test), classifier = digits(), Classifier()
    trainer = lightning.Trainer(
        max_steps=steps, precision="bf16-mixed", devices=1, logger=False, enable_checkpointing=False
    )
    loaders = (DataLoader(TensorDataset(*x), 128, shuffle=x is train) for x in (train, test))
    trainer.fit(classifier, *loaders)
    return accuracy(classifier.model, *test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    print(f"Test accuracy: {main(parser.parse_args().steps):.1%}")
