"""Which of two labels is the event. The alphabet is no guide: 'deceased' sorts before 'living'."""

from fcs.errors import FcsValueError
from fcs.expressions.values import Value, collation

_NO_EVENT = {
    *("0", "no", "n", "false", "none", "absent", "negative", "control", "healthy"),
    *("alive", "living", "survived", "censor", "censored", "censoring", "no event"),
}


def means_no_event(label: str) -> bool:
    """Tell whether `label` is a usual word for the lack of an event."""
    return label.strip().casefold() in _NO_EVENT


def check_status(status: Value, text: str) -> None:
    """Refuse two labels unless the second is the event, by their meaning or a declared order."""
    if not status.coded or status.labels == ("1", "2"):
        return
    first, second = status.labels
    declared = status.kind == "ordered" or collation(first) > collation(second)
    if means_no_event(second) or not (declared or means_no_event(first)):
        # Users copy the example, so it names one label only where that is clearly the event.
        events = [first] if means_no_event(second) else [first, second]
        raise FcsValueError(
            f"Which of {first!r} and {second!r} is the event? Write the status as a condition, "
            f"as in {' or '.join(f'{text} == {event!r}' for event in events)}."
        )
