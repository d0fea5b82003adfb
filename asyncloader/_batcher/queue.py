"""The requests that wait, and which of them make the next batch."""

import asyncio
import heapq
import math
from collections.abc import Hashable
from typing import Any

# The user's key, and what our collate needs to be equal.
GroupKey = tuple[Hashable, Hashable]

_MARGIN = 1.5  # a request with less than this many usual batch times left is served last


class Request:
    __slots__ = ("arrived", "cost", "deadline", "future", "group", "number", "sample", "timer")

    def __init__(
        self, sample: Any, future: asyncio.Future[Any], cost: float, arrived: float, deadline: float
    ) -> None:
        self.sample = sample
        self.future = future
        self.cost = cost
        self.arrived = arrived
        self.deadline = deadline
        self.number = 0
        self.group: Group | None = None  # while it waits
        self.timer: asyncio.TimerHandle | None = None


class Group:
    """Requests that may share a batch."""

    __slots__ = ("cost", "heap", "key", "waiting")

    def __init__(self, key: GroupKey) -> None:
        self.key = key
        self.waiting: dict[int, Request] = {}  # oldest first
        # Entries are a negated priority and a number. Some may be of requests that have left.
        self.heap: list[tuple[float, int]] = []
        self.cost = 0.0

    def lasts_until(self, time: float) -> bool:
        return any(request.deadline >= time for request in reversed(self.waiting.values()))

    def best(self) -> tuple[float, int]:
        while self.heap[0][1] not in self.waiting:
            heapq.heappop(self.heap)
        return self.heap[0]


class RequestQueue:
    """Serves the highest priority first, then the oldest, over all groups, so none starves."""

    def __init__(self, max_size: int, max_cost: float, max_delay: float) -> None:
        self.length = 0
        self._max_size = max_size
        self._max_cost = max_cost
        self._max_delay = max_delay
        self._groups: dict[GroupKey, Group] = {}
        self._count = 0

    def add(self, request: Request, key: GroupKey, priority: float) -> None:
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = Group(key)
        request.number = self._count = self._count + 1
        request.group = group
        group.waiting[request.number] = request
        group.cost += request.cost
        heapq.heappush(group.heap, (-priority, request.number))
        self.length += 1

    def remove(self, request: Request) -> None:
        """Take a request out, if it is still waiting."""
        if (group := request.group) is None:
            return
        self._take_out(request, group)
        if len(group.heap) > 2 * len(group.waiting) + 64:
            group.heap = sorted(entry for entry in group.heap if entry[1] in group.waiting)

    def all(self) -> list[Request]:
        return [request for group in self._groups.values() for request in group.waiting.values()]

    def next_due(self) -> float:
        """When the first group stops waiting for more requests."""
        return min(map(self._due, self._groups.values()), default=math.inf)

    def ready_group(self, now: float, answered_at: float = -math.inf) -> Group | None:
        """The group to serve next, among those that are due.

        One whose requests would all expire before `answered_at` gives way to the others.
        """
        groups = [g for g in self._groups.values() if not self._max_delay or self._due(g) <= now]
        if len(groups) > 1:
            groups = [g for g in groups if g.lasts_until(answered_at)] or groups
        return min(groups, key=Group.best, default=None)

    def take(self, group: Group, now: float, usual: float) -> list[Request]:
        """Remove a batch from the group. It is empty if all its requests had ended or expired.

        A batch takes `usual` seconds. A request with little more time left only fills spare room,
        and one with less is taken only when no other can be. Otherwise an overloaded queue would
        serve nothing but requests that expire in the model.
        """
        batch: list[Request] = []
        late: list[tuple[float, int]] = []
        heap, waiting = group.heap, group.waiting
        room, safe = self._max_cost, now + _MARGIN * usual
        while heap and len(batch) < self._max_size:
            request = waiting.get(heap[0][1])
            if request is not None and request.cost > room:
                break
            entry = heapq.heappop(heap)
            if request is None:
                continue
            if request.future.done() or request.deadline <= now:
                self._take_out(request, group)  # its own timer or its caller deals with it
            elif request.deadline < safe:
                late.append(entry)
            else:
                self._take_out(request, group)
                batch.append(request)
                room -= request.cost
        for entry in late:
            request = waiting[entry[1]]
            fits = len(batch) < self._max_size and request.cost <= room
            if fits and request.deadline >= now + usual:
                self._take_out(request, group)
                batch.append(request)
                room -= request.cost
            else:
                heapq.heappush(heap, entry)
        return self.take(group, now, 0.0) if late and not batch else batch

    def kept_apart(self, group: Group) -> int:
        """How many requests wait that differ from this group's only in shape or dtype."""
        key = {group.key[0]}  # compared as `add` compares it: a tensor's == gives no bool
        return sum(
            len(g.waiting) for g in self._groups.values() if g is not group and g.key[0] in key
        )

    def _take_out(self, request: Request, group: Group) -> None:
        request.group = None
        del group.waiting[request.number]
        group.cost -= request.cost
        self.length -= 1
        if not group.waiting:
            del self._groups[group.key]

    def _due(self, group: Group) -> float:
        if len(group.waiting) >= self._max_size or group.cost >= self._max_cost:
            return -math.inf
        return next(iter(group.waiting.values())).arrived + self._max_delay
