"""What is compared, and at what size."""

from typing import NamedTuple


class Scale(NamedTuple):
    side: int
    images: tuple[int, int, int]  # the most for training, hold-out and test
    batch: int
    steps: int
    trials: int
    evaluations: int  # after the one at the start
    whole_grid: bool = False  # try every setting, and not only those downhill
    most_filters: int = 128

    @property
    def stops(self) -> list[int]:
        """Where the test loss is taken: more often early, where it moves fastest."""
        shares = [(n / self.evaluations) ** 1.5 for n in range(self.evaluations + 1)]
        return sorted({round(share * self.steps) for share in shares})

    def __str__(self) -> str:
        return (
            f"{self.side} × {self.side}, {self.images[0]:,} images, batch {self.batch:,}, "
            f"{self.steps:,} steps, {self.trials} trials"
            + f", at most {self.most_filters} filters"
            * (self.most_filters < 128)
        )


class Method(NamedTuple):
    head: str  # "trained" by the optimiser, the "paper"'s or our "default"
    adam: bool
    keeps_refits: bool = False  # the head refitted for an evaluation replaces the one in training
    starts_fitted: bool = True


METHODS = {
    "SGO": Method("trained", False),
    "ULR-SGO": Method("paper", False),
    "Adam": Method("trained", True),
    "ULR-Adam": Method("paper", True),
    "default head": Method("default", True),
    "SGO-refit": Method("trained", False, keeps_refits=True),
    "SGO-random": Method("trained", False, starts_fitted=False),
    "Adam-random": Method("trained", True, starts_fitted=False),
}


class Cell(NamedTuple):
    data: str
    filters: int  # 0 is the ordinary LeNet-5
    loss: str

    @property
    def name(self) -> str:
        return f"{self.data}-{self.filters or 'ordinary'}-{self.loss}"

    @property
    def title(self) -> str:
        if not self.filters:
            return "LeNet-5"
        return f"{'LeNet-5' if self.data == 'mnist' else 'All-CNN-C'} CKN, {self.filters} filters"

    @property
    def methods(self) -> list[str]:
        others = ["SGO-refit"] if self.filters else ["ULR-Adam", "SGO-random", "Adam-random"]
        return ["SGO", "ULR-SGO", "Adam", "default head", *others]

    def scale(self, size: str) -> Scale:
        return SIZES[size][self.data, self.filters]


KERNEL_CELLS = [
    Cell(data, filters, loss)
    for loss in ("squared", "logistic")
    for data in ("mnist", "cifar")
    for filters in (8, 128)
]
ORDINARY = Cell("mnist", 0, "squared")
CELLS = [*KERNEL_CELLS, ORDINARY]

_MNIST, _CIFAR = (50_000, 10_000, 10_000), (40_000, 10_000, 10_000)
SIZES = {
    "smoke": {
        (data, filters): Scale(side, (48, 16, 16), 16, 1, 2, 1, most_filters=12)
        for data, side, widths in [
            ("mnist", 14, (8, 128)),
            ("cifar", 8, (8, 128)),
            ("mnist", 28, (0,)),
        ]
        for filters in widths
    },
    "reduced": {
        ("mnist", 8): Scale(28, (8000, 2000, 3000), 512, 100, 3, 4),
        ("mnist", 128): Scale(14, (4000, 2000, 2000), 512, 40, 3, 3),
        ("cifar", 8): Scale(16, (8000, 2000, 3000), 512, 100, 3, 4),
        ("cifar", 128): Scale(8, (4000, 2000, 2000), 256, 40, 3, 3),
        ("mnist", 0): Scale(28, (10_000, 2000, 3000), 1024, 100, 3, 4),
    },
    "full": {
        ("mnist", 8): Scale(28, _MNIST, 16_384, 1000, 10, 20, True),
        ("mnist", 128): Scale(28, _MNIST, 1024, 1000, 10, 20, True),
        ("cifar", 8): Scale(32, _CIFAR, 4096, 1000, 10, 20, True),
        ("cifar", 128): Scale(32, _CIFAR, 256, 1000, 10, 20, True),
        ("mnist", 0): Scale(28, _MNIST, 4096, 1000, 10, 20, True),
    },
}
