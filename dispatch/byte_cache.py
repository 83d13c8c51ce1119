"""Keeps plans, programs or traces, up to a number of bytes."""

import os
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

Holdings = Mapping[int, int]  # the bytes of each object that something keeps alive, by that object's id

_FEWEST_RECENT = 8
_UNSETTLED = 4  # a plan grows when it first runs, so the newest entries are weighed again


class Holder(Protocol):
    def holdings(self) -> Holdings: ...


class _Entry:
    __slots__ = ("holdings", "is_used", "value")

    def __init__(self, value: Holder) -> None:
        self.value, self.is_used = value, False
        self.holdings: Holdings = {}


class ByteCache:
    """What several entries hold counts once, and the limit is for what comes on top of the heaviest of them.

    The oldest entry goes first, but one that has been used since its last turn gets another. Threads may share it.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes, self.has_overflowed = limit, 0, False
        self._entries: dict[Hashable, _Entry] = {}
        self._holders: Counter[int] = Counter()
        self._sizes: dict[int, int] = {}
        self._newest: deque[Hashable] = deque(maxlen=_UNSETTLED)
        self._heaviest = 0
        self._is_counted = True  # false during an edit, and after one that Ctrl-C or a fork cut short
        self._lock = threading.Lock()
        _caches.add(self)

    def get(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.is_used = True
        return entry.value

    def put(self, key: Hashable, value: Holder) -> Any:
        """Return the value that the key has, which is another thread's if that came first."""
        with self._lock:
            if not self._is_counted:
                self._count_again()
            self._is_counted = False
            entry = self._entries.setdefault(key, _Entry(value))
            self._newest.append(key)
            for each in filter(None, map(self._entries.get, self._newest)):
                if (holdings := each.value.holdings()) != each.holdings:
                    self._note(each, holdings)
            while self.nbytes > self.limit + self._heaviest and len(self._entries) > 1:
                oldest = self._entries.pop(oldest_key := next(iter(self._entries)))
                if oldest.is_used or oldest is entry:
                    self._entries[oldest_key], oldest.is_used = oldest, False
                else:
                    self._note(oldest, {})
                    self.has_overflowed = True
            self._is_counted = True
            return entry.value

    def _count_again(self) -> None:
        self.nbytes, self._holders, self._sizes = 0, Counter(), {}
        for entry in self._entries.values():
            entry.holdings = {}
            self._note(entry, entry.value.holdings())

    def _note(self, entry: _Entry, holdings: Holdings) -> None:
        for held in entry.holdings:
            self._holders[held] -= 1
            if not self._holders[held]:
                del self._holders[held]
                self.nbytes -= self._sizes.pop(held)
        for held, size in holdings.items():
            self.nbytes += size - self._sizes.get(held, 0)
            self._holders[held], self._sizes[held] = self._holders[held] + 1, size
        entry.holdings, self._heaviest = holdings, max(self._heaviest, sum(holdings.values()))


class Recent:
    """Keeps the latest entries, for those that are so cheap to make that weighing them all would not pay."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self.get = self._entries.get

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """It takes all the others to be as large as this one."""
        entries = self._entries
        entries[key] = value
        while len(entries) > _FEWEST_RECENT + self._limit // nbytes:
            try:
                entries.popitem(last=False)
            except KeyError:  # Other threads have emptied it.
                return


_caches: weakref.WeakSet[ByteCache] = weakref.WeakSet()


def _renew_locks() -> None:
    for cache in _caches:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
