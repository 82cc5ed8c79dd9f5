"""Fine-tune a pretrained sentence encoder with Trainer, under its own last layer and under ours.

REVIEWS is a CSV or Parquet file of the Women's E-Commerce Clothing Reviews. The task is a review's
rating, from its title. Each head's rates are chosen on validation rows, on seed 0.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import torch
import transformers

from ulr_array.torch import use_reduced_head
from validation.benchmark.timing import table
from validation.ledger import Ledger, Record

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BODY_RATES, HEAD_RATES = (1e-4, 3e-4, 1e-3), (1e-3, 1e-2, 1e-1)
ROWS = {"train": 3200, "validation": 1000, "test": 3000}


def read(path: Path) -> dict[str, list[dict[str, Any]]]:
    query = 'select "Title", "Rating" from query_table(?) where "Title" is not null'
    rows = duckdb.connect().execute(query, [str(path)]).fetchall()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    order = iter(np.random.default_rng(0).permutation(len(rows)))
    picked = {name: [rows[next(order)] for _ in range(count)] for name, count in ROWS.items()}
    return {
        name: [{**tokenizer(title), "labels": int(rating) - 1} for title, rating in own]
        for name, own in picked.items()
    }


def fine_tune(data: dict[str, Any], body_rate: float, head_rate: float | None, seed: int) -> Record:
    """One pass. With no `head_rate`, the head is solved."""
    transformers.set_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=5)
    if head_rate is None:
        use_reduced_head(model)
    groups = [
        {"params": list(model.base_model.parameters()), "lr": body_rate},
        {"params": list(model.classifier.parameters()), "lr": head_rate or 0.0},
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=64,
            warmup_steps=10,
            save_strategy="no",
            seed=seed,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data["train"],
            processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
            optimizers=(torch.optim.AdamW(groups, fused=True), None),
        )
        trainer.train()
        held, test = (trainer.predict(data[name]) for name in ("validation", "test"))
    return {
        "validation": held.metrics["test_loss"],
        "loss": test.metrics["test_loss"],
        "accuracy": float(np.mean(test.predictions.argmax(1) == test.label_ids)),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m validation.fine_tune_text", description=__doc__
    )
    parser.add_argument("reviews", metavar="REVIEWS", type=Path)
    parser.add_argument("--results", type=Path, default=Path("validation/results"))
    given = parser.parse_args(arguments)
    data = read(given.reviews)
    ledger = Ledger(given.results / "fine-tune-text.jsonl", ("body_rate", "head_rate", "seed"))

    def run(*key: Any) -> Record:
        return ledger.get(key, partial(fine_tune, data, *key))

    def best(rates: list[tuple[float, float | None]]) -> tuple[float, float | None]:
        return min(rates, key=lambda pair: run(*pair, 0)["validation"])

    shared = best([(rate, rate) for rate in BODY_RATES])
    own = best([shared, *((shared[0], rate) for rate in HEAD_RATES)])
    chosen = {
        "`nn.Linear`, one rate": shared,
        "`nn.Linear`, a rate of its own": best([(rate, own[1]) for rate in BODY_RATES]),
        "`use_reduced_head`": best([(rate, None) for rate in BODY_RATES]),
    }
    rows = []
    for name, rates in chosen.items():
        runs = [run(*rates, seed) for seed in range(3)]
        loss, accuracy = ([x[key] for x in runs] for key in ("loss", "accuracy"))
        rows.append([
            name,
            ", ".join(f"{rate:g}" for rate in dict.fromkeys(rates) if rate),
            f"{statistics.mean(loss):.3f} ± {statistics.stdev(loss):.3f}",
            f"{statistics.mean(accuracy):.1%} ± {statistics.stdev(accuracy):.1%}",
        ])  # fmt: skip
    print(table(MODEL, ["Last layer", "Rates", "Test loss", "Test accuracy"], rows))


if __name__ == "__main__":
    main()
