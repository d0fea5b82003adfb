"""The requests that wait, and which of them make the next batch."""

import asyncio
import bisect
import math
from collections import deque
from collections.abc import Hashable
from typing import Any

# The user's key, and what our collate needs to be equal.
GroupKey = tuple[Hashable, Hashable]

_MARGIN = 1.5  # a request with less than this many usual batch times left is served last


class Pieces:
    """What a stream's caller has yet to read."""

    def __init__(self) -> None:
        self.unread = deque[Any]()
        self.changed = asyncio.Event()


class Request:
    """Its `future` gets the result or the error. That of a stream is done when the stream ends."""

    __slots__ = (
        "arrived",
        "cost",
        "deadline",
        "future",
        "group",
        "pieces",
        "priority",
        "sample",
        "timer",
    )

    def __init__(
        self,
        sample: Any,
        future: asyncio.Future[Any],
        priority: float,
        cost: float,
        arrived: float,
        deadline: float,
        pieces: Pieces | None = None,
    ) -> None:
        self.sample = sample
        self.future = future
        self.priority = priority
        self.cost = cost
        self.arrived = arrived
        self.deadline = deadline
        self.pieces = pieces
        self.group: Group | None = None  # while it waits
        self.timer: asyncio.TimerHandle | None = None

    def rank(self) -> tuple[float, float]:
        """The lowest is served first."""
        return -self.priority, self.arrived


class Group:
    """Requests that may share a batch."""

    __slots__ = ("cost", "key", "urgent", "waiting")

    def __init__(self, key: GroupKey) -> None:
        self.key = key
        self.waiting: list[Request] = []  # by rank
        self.cost = 0.0
        self.urgent: Request | None = None  # while this one waits, `max_delay` does not apply

    def lasts_until(self, time: float) -> bool:
        return any(request.deadline >= time for request in reversed(self.waiting))

    def best(self) -> tuple[float, float]:
        return self.waiting[0].rank()

    def first_arrival(self) -> float:
        if self.waiting[0].priority == self.waiting[-1].priority:
            return self.waiting[0].arrived
        return min(request.arrived for request in self.waiting)


class RequestQueue:
    """Serves the highest priority first, then the oldest, over all groups, so none starves."""

    def __init__(self, max_size: int, max_cost: float, max_delay: float) -> None:
        self.length = 0
        self._max_size = max_size
        self._max_cost = max_cost
        self._max_delay = max_delay
        self._groups: dict[GroupKey, Group] = {}

    def add(self, request: Request, key: GroupKey) -> None:
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = Group(key)
        waiting = group.waiting
        if waiting and request.priority > waiting[-1].priority:
            bisect.insort(waiting, request, key=Request.rank)
        else:
            waiting.append(request)
        request.group = group
        group.cost += request.cost
        self.length += 1

    def remove(self, request: Request) -> None:
        """Take a request out, if it is still waiting."""
        if (group := request.group) is None:
            return
        request.group, waiting = None, group.waiting
        first_equal = bisect.bisect_left(waiting, request.rank(), key=Request.rank)
        del waiting[waiting.index(request, first_equal)]
        self._taken_from(group, 1, request.cost)

    def hurry(self, request: Request) -> None:
        """Let a request, and those ahead of it in its group, wait for no more company."""
        if request.group:
            request.group.urgent = request

    def all(self) -> list[Request]:
        return [request for group in self._groups.values() for request in group.waiting]

    def next_due(self) -> float:
        """When the first group stops waiting for more requests."""
        return min(map(self._due, self._groups.values()), default=math.inf)

    def ready_group(self, now: float, answered_at: float = -math.inf) -> Group | None:
        """The group to serve next, among those that are due.

        One whose requests would all expire before `answered_at` gives way to the others.
        """
        groups = list(self._groups.values())
        if self._max_delay:
            groups = [g for g in groups if self._due(g) <= now]
        if len(groups) > 1:
            return min([g for g in groups if g.lasts_until(answered_at)] or groups, key=Group.best)
        return groups[0] if groups else None

    def take(self, group: Group, now: float, usual: float) -> list[Request]:
        """Remove a batch from the group. It is empty if all its requests had ended or expired.

        A batch takes `usual` seconds. A request with little more time left only fills spare room,
        and one with less is taken only when no other can be. Otherwise an overloaded queue would
        serve nothing but requests that expire in the model.
        """
        batch: list[Request] = []
        late: list[Request] = []
        places, max_cost, safe = self._max_size, self._max_cost, now + _MARGIN * usual
        cost: float = 0
        seen = 0
        for request in group.waiting:
            if not places or cost + request.cost > max_cost:
                break
            seen += 1
            if request.future.done() or request.deadline <= now:
                request.group = None  # its own timer or its caller deals with it
                group.cost -= request.cost
            elif request.deadline < safe:
                late.append(request)
            else:
                request.group = None
                batch.append(request)
                places -= 1
                cost += request.cost
        left = []
        for request in late:
            if places and cost + request.cost <= max_cost and request.deadline >= now + usual:
                request.group = None
                batch.append(request)
                places -= 1
                cost += request.cost
            else:
                left.append(request)
        group.waiting[:seen] = left
        self._taken_from(group, seen - len(left), cost)
        return self.take(group, now, 0.0) if late and not batch else batch

    def kept_apart(self, group: Group) -> int:
        """How many requests wait that differ from this group's only in shape or dtype."""
        key = {group.key[0]}  # compared as `add` compares it: a tensor's == gives no bool
        return sum(
            len(g.waiting) for g in self._groups.values() if g is not group and g.key[0] in key
        )

    def _taken_from(self, group: Group, count: int, cost: float) -> None:
        self.length -= count
        group.cost -= cost
        if not group.waiting:
            del self._groups[group.key]

    def _due(self, group: Group) -> float:
        if len(group.waiting) >= self._max_size or group.cost >= self._max_cost:
            return -math.inf
        if group.urgent and group.urgent.group:
            return -math.inf
        return group.first_arrival() + self._max_delay
