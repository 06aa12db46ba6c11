"""Loading data takes the time that --loader-time gives, however long it takes here."""

import functools
import weakref
from typing import Any

from torch.utils.data import dataloader

from . import link


class Loading:
    def __init__(self, batch_s: float) -> None:
        self._batch_ns = round(batch_s * 1e9)
        self._has_loaded = False
        self._due_ns: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        iterator = dataloader._BaseDataLoaderIter
        fetch = iterator.__next__

        @functools.wraps(fetch)
        def fetch_then_wait(batches: Any) -> Any:
            with link.sleeping_for_free():
                batch = fetch(batches)
            self._has_loaded = True
            if self._batch_ns:
                link.sleep_ns(self._wait_ns(batches))
            return batch

        iterator.__next__ = fetch_then_wait  # type: ignore[method-assign,assignment]

    def begin_step(self) -> None:
        """A script with no DataLoader is taken to load one batch a step, by itself."""
        if self._batch_ns and not self._has_loaded:
            link.sleep_ns(self._batch_ns)

    def _wait_ns(self, batches: Any) -> int:
        """Workers load side by side while the script runs, until they are enough batches ahead."""
        if not batches._num_workers:
            return self._batch_ns
        now_ns = link.clock_ns()
        ahead_ns = batches._prefetch_factor * self._batch_ns
        due_ns: int = max(self._due_ns.get(batches, now_ns), now_ns - ahead_ns)
        due_ns += self._batch_ns // batches._num_workers
        self._due_ns[batches] = due_ns
        return max(due_ns - now_ns, 0)
