"""What one more row adds to the time of a step. It differs by machine, so it is timed."""

from dataclasses import dataclass

# Until it is timed: reading the weights takes as long as multiplying so many rows.
_READING_ROWS = 7
_PRIOR_ROWS = 8  # That guess counts for as much as so many rows that were timed.


@dataclass(slots=True)
class _Timings:
    """Of the steps that decode one number of sequences. The latest count most."""

    plain_seconds: float = 0
    drafted_rows: float = 0
    extra_steps: float = 0  # The time that those rows added, in plain steps.

    def fade(self, factor: float) -> None:
        self.drafted_rows *= factor
        self.extra_steps *= factor


class RowPrices:
    def __init__(self) -> None:
        self._timings: dict[int, _Timings] = {}

    def of(self, sequences: int) -> float:
        """As a share of a step that decodes so many sequences without drafts."""
        prior, own = 1 / (sequences + _READING_ROWS), self._timings.get(sequences) or _Timings()
        price = (own.extra_steps + prior * _PRIOR_ROWS) / (own.drafted_rows + _PRIOR_ROWS)
        return max(price, prior / 4)

    def note(self, sequences: int, drafted_rows: int, seconds: float) -> None:
        own = self._timings.setdefault(sequences, _Timings())
        if not drafted_rows:
            own.plain_seconds = (seconds + (own.plain_seconds or seconds)) / 2
            own.fade(0.98)  # So that a price which has stopped all drafts is tried again.
        elif own.plain_seconds:
            own.fade(0.9)
            own.drafted_rows += drafted_rows
            # No row costs more than one of a plain step, unless the machine has stalled.
            own.extra_steps += min(seconds / own.plain_seconds - 1, drafted_rows / sequences)
