"""An optional progress bar for the front doors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(shown: bool, total: int | None, title: str) -> Iterator[Callable[..., Any]]:
    """Yields the function that advances it, by one or by its argument."""
    if not shown:
        yield lambda count=1: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress needs tqdm; install ulr-array with its [demo] extra") from error
    with tqdm(total=total, desc=title) as bar:
        yield bar.update
