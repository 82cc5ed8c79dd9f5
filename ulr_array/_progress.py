"""An optional progress bar for the front doors."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(shown: bool | None, total: int | None, title: str) -> Iterator[Callable[..., Any]]:
    """Yields the function that advances it, by one or by its argument, and shows its keywords.

    None shows it in a terminal or a notebook, if tqdm is installed and the work takes a while.
    """
    delay = 0 if shown else 1
    if shown is None:
        is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        shown = is_watched and importlib.util.find_spec("tqdm") is not None
    if not shown:
        yield lambda count=1, **figures: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress needs tqdm; install ulr-array with its [demo] extra") from error
    with tqdm(total=total, desc=title, delay=delay) as bar:

        def advance(count: int = 1, **figures: float) -> None:
            bar.set_postfix(figures, refresh=False)
            bar.update(count)

        yield advance
