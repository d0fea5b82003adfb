"""A loader's position, with every rule about the start and the end of an epoch."""

from asyncloader._order.base import BatchItems, Position, SourceState


class Cursor:
    """The position after the last delivered batch. Reading ahead does not move it."""

    def __init__(self) -> None:
        self.move_to(Position(0))

    def move_to(self, start: Position) -> None:
        """Make the next loop begin at `start`."""
        self.epoch, self.position, self.batches, self.source_state, done, self.skipped = start
        self.step = 0  # of this pass: all steps before it were delivered
        self._done = set(done)  # steps after `step` that were delivered
        self._out_of_order: dict[int, tuple[BatchItems, int]] = {}
        self._next: Position | None = start

    def next_start(self) -> Position:
        """Where a new loop would begin."""
        return self._next or Position(self.epoch + 1)

    def begin(self, start: Position) -> None:
        """Record that a loop has asked for its first batch."""
        self.move_to(start)
        self._next = None

    def advance(self, step: int, through: int, batch: BatchItems) -> None:
        """Record a delivered batch. The steps up to `through` were delivered before a resume."""
        self.batches += 1
        if step != self.step:
            self._done.add(step)
            self._out_of_order[step] = (batch._replace(items=None), through)
            return
        while True:
            self.position, self.source_state = batch.after, batch.source_state
            self.step = through + 1
            if self.step not in self._out_of_order:
                break
            batch, through = self._out_of_order.pop(self.step)
        if self._done:
            self._done = {later for later in self._done if later >= self.step}

    def finish(self, final_state: SourceState) -> None:
        """Record that the epoch's last batch was delivered."""
        chosen = self._next
        self.move_to(chosen or Position(self.epoch + 1))
        if chosen is None and final_state and "state" in final_state:
            self.source_state = final_state  # only for saving: the source is there already

    def set_epoch(self, epoch: int, *, live: bool) -> None:
        """Choose the next loop's epoch. A running loop keeps moving the cursor until it ends."""
        if self._next is not None and self._next.epoch == epoch:
            return
        if live:
            self._next = Position(epoch)
        else:
            self.move_to(Position(epoch))

    def apply_set_epoch(self) -> None:
        """Move to an epoch that was chosen during a loop. No loop may be running."""
        planned = self._next
        if planned and (planned.epoch, planned.batches) != (self.epoch, self.batches):
            self.move_to(planned)

    def current(self) -> Position:
        """The position after the batches delivered so far."""
        done = frozenset(step - self.step for step in self._done)
        state = self.source_state
        return Position(self.epoch, self.position, self.batches, state, done, self.skipped)
