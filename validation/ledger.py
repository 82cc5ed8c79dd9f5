"""Finished runs, one JSON line each, so that an interrupted experiment can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Key = tuple[Any, ...]


class Ledger:
    """Runs by the values of the fields `names`. Several processes may add to one file."""

    def __init__(self, path: Path, names: tuple[str, ...]) -> None:
        self.path, self.names = path, names
        self.runs: dict[Key, Record] = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            try:
                record = json.loads(line)
            except ValueError:  # cut short by an interruption, so it is run again
                continue
            self.runs[tuple(record[name] for name in names)] = record

    def get(self, key: Key, run: Callable[[], Record]) -> Record:
        """The record as it will be read back, so that a resumed search decides alike."""
        if key not in self.runs:
            text = json.dumps(dict(zip(self.names, key, strict=True)) | run())
            rounded = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.5g}"))
            unfinished = self.path.exists() and self.path.read_bytes()[-1:] not in (b"", b"\n")
            with self.path.open("a") as file:
                file.write("\n" * unfinished + json.dumps(rounded, separators=(",", ":")) + "\n")
            self.runs[key] = rounded
        return self.runs[key]
