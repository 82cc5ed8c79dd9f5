"""Keeping OpenBLAS's thread pools from fighting each other.

The NumPy and SciPy wheels each bring an OpenBLAS whose idle threads spin, as torch's do. Once
two pools are awake they compete for the cores, and small calls take ten times longer. A pool
that is limited to one thread during a call stays asleep.
"""

import functools
import threading
from typing import Any

from threadpoolctl import ThreadpoolController


class OneThread:
    """A scope, safe to nest and to share between threads, that limits some of the pools."""

    def __init__(self, spare_numpy: bool) -> None:
        self._spare_numpy = spare_numpy
        self._lock = threading.Lock()
        self._depth = 0
        self._limited: list[tuple[Any, int]] = []

    @functools.cached_property
    def _pools(self) -> list[Any]:
        pools = ThreadpoolController().select(internal_api="openblas").lib_controllers
        if not self._spare_numpy:
            return list(pools)
        # A lone pool is shared with NumPy, so nothing competes with it.
        return [pool for pool in pools if len(pools) > 1 and "numpy" not in pool.filepath]

    def threads(self) -> int:
        """How many the pools may use now, which follows any limit that the user has set."""
        return int(min((pool.get_num_threads() for pool in self._pools), default=1))

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                counts = [(pool, pool.get_num_threads()) for pool in self._pools]
                self._limited = [(pool, count) for pool, count in counts if count > 1]
                for pool, _ in self._limited:
                    pool.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for pool, count in self._limited:
                    pool.set_num_threads(count)


SCIPY_POOL = OneThread(spare_numpy=True)
EVERY_POOL = OneThread(spare_numpy=False)
