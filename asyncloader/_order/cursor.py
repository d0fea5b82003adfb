"""A loader's position, with every rule about the start and the end of an epoch."""

from asyncloader._order.base import BatchItems, Position, SourceState


class Cursor:
    """The position after the last delivered batch. Reading ahead does not move it.

    A signal handler may read it, and Python runs those at calls and at the turns of a loop. So
    neither comes between the assignments of one move.
    """

    def __init__(self) -> None:
        self.move_to(Position(0))

    def move_to(self, start: Position) -> None:
        """Make the next loop begin at `start`."""
        done = set(start.done)
        self.epoch, self.position, self.batches, self.source_state, _, self.skipped = start[:6]
        self._start = start
        self.step = 0  # of this pass: all steps before it were delivered
        self._done = done  # steps after `step` that were delivered
        self._out_of_order: dict[int, tuple[BatchItems, int]] = {}
        self._next: Position | None = start
        self._at_end = False  # the last batch was delivered, and `finish` is about to be called

    def next_start(self) -> Position:
        """Where a new loop would begin."""
        return self._next or Position(self.epoch + 1)

    def begin(self, start: Position) -> None:
        """Record that a loop has asked for its first batch."""
        self.move_to(start)
        self._next = None

    def advance(self, step: int, through: int, batch: BatchItems) -> None:
        """Record a delivered batch. The steps up to `through` were delivered before a resume."""
        if step != self.step:
            self._out_of_order[step] = (batch._replace(items=None), through)
            self.batches += 1
            self._done.add(step)
            return
        while through + 1 in self._out_of_order:
            batch, through = self._out_of_order.pop(through + 1)
        if self._done:
            self._done = {later for later in self._done if later > through}
        self.position, self.source_state, self._at_end = batch.after, batch.source_state, batch.last
        self.step = through + 1
        self.batches += 1

    def finish(self, final_state: SourceState) -> None:
        """Record that the epoch's last batch was delivered."""
        upcoming = self.next_start()
        self.move_to(self._following(final_state))
        self._next = upcoming  # the source's state is only for saving: it is there already

    def _following(self, final_state: SourceState) -> Position:
        lasting = final_state if final_state and "state" in final_state else None
        return self._next or Position(self.epoch + 1, source_state=lasting)

    def set_epoch(self, epoch: int, *, live: bool) -> None:
        """Choose the next loop's epoch. A running loop keeps moving the cursor until it ends."""
        if self._next is not None and self._next.epoch == epoch:
            return
        if live:
            self._next = Position(epoch)
        else:
            self.move_to(Position(epoch))

    def savepoint(self) -> dict[str, object]:
        """For `roll_back`. The loop cannot go on after that, but the position is true."""
        return {**vars(self), "_done": self._done.copy()}

    def roll_back(self, savepoint: dict[str, object]) -> None:
        vars(self).update(savepoint)

    def apply_set_epoch(self) -> None:
        """Move to an epoch that was chosen during a loop. No loop may be running."""
        planned = self._next
        if planned and (planned.epoch, planned.batches) != (self.epoch, self.batches):
            self.move_to(planned)

    def current(self) -> Position:
        """The position after the batches delivered so far."""
        if self._at_end:
            return self._following(self.source_state)
        done = frozenset(step - self.step for step in self._done)
        moved = self.epoch, self.position, self.batches, self.source_state, done, self.skipped
        return Position(*moved, self._start.remainder, self._start.parts)
