"""Keeps the plans of recent calls, up to a number of bytes."""

import os
import threading
from collections.abc import Hashable

from numkern.dispatch.plan import Plan


class PlanCache:
    """The oldest plan goes first. Planning again is cheap, so a hit is not made to pay for keeping any other order."""

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._plans: dict[Hashable, Plan] = {}
        self._sizes: dict[Hashable, int] = {}
        self.get = self._plans.get
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def put(self, key: Hashable, plan: Plan) -> None:
        """Add a plan, or note that it has grown."""
        with self._lock:
            size = plan.nbytes
            self.nbytes += size - self._sizes.get(key, 0)
            self._plans[key], self._sizes[key] = plan, size
            while self.nbytes > self.limit and len(self._plans) > 1:
                oldest = next(iter(self._plans))
                del self._plans[oldest]
                self.nbytes -= self._sizes.pop(oldest, 0)
