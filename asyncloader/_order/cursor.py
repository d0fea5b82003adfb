"""Where a loader stands: every rule about the start and the end of an epoch."""

from asyncloader._order.base import BatchItems, Position, SourceState


class Cursor:
    """Moves only when a batch is delivered."""

    def __init__(self) -> None:
        self.move_to(Position(0))

    def move_to(self, start: Position) -> None:
        """Make `start` the place where the next loop begins."""
        self.epoch, self.position, self.batches, self.source_state, done, self.skipped = start
        self.step = 0  # of this pass: all steps before it were delivered
        self._done = set(done)  # steps after `step` that were delivered
        self._ahead: dict[int, tuple[BatchItems, int]] = {}
        self._planned: Position | None = start

    def next_start(self) -> Position:
        """Where a new loop would begin."""
        return self._planned or Position(self.epoch + 1)

    def begin(self, start: Position) -> None:
        """A loop has asked for its first batch."""
        self.move_to(start)
        self._planned = None

    def advance(self, step: int, through: int, draw: BatchItems) -> None:
        """A batch was delivered. The steps after it, up to `through`, had been before a resume."""
        self.batches += 1
        if step != self.step:
            self._done.add(step)
            self._ahead[step] = (draw._replace(items=None), through)
            return
        while True:
            self.position, self.source_state, self.step = draw.after, draw.source_state, through + 1
            if self.step not in self._ahead:
                break
            draw, through = self._ahead.pop(self.step)
        if self._done:
            self._done = {later for later in self._done if later >= self.step}

    def finish(self, mark: SourceState) -> None:
        """The epoch's last batch was delivered."""
        chosen = self._planned
        self.move_to(chosen or Position(self.epoch + 1))
        if chosen is None and mark and "state" in mark:
            self.source_state = mark  # for a saved state; the live object is there already

    def set_epoch(self, epoch: int, *, live: bool) -> None:
        """Choose the next loop's epoch. A live loop goes on moving the cursor until it ends."""
        if self._planned is not None and self._planned.epoch == epoch:
            return
        if live:
            self._planned = Position(epoch)
        else:
            self.move_to(Position(epoch))

    def apply_set_epoch(self) -> None:
        """No loop is live, so an epoch that was chosen during one becomes the present."""
        planned = self._planned
        if planned and (planned.epoch, planned.batches) != (self.epoch, self.batches):
            self.move_to(planned)

    def current(self) -> Position:
        """The place after what was delivered."""
        done = frozenset(step - self.step for step in self._done)
        return Position(
            self.epoch, self.position, self.batches, self.source_state, done, self.skipped
        )
