"""Ctrl-C can arrive between any two bytecodes, those of a `finally` block included."""

from collections.abc import Callable


def with_ending(action: Callable[[], object], ending: Callable[[], object]) -> None:
    """Calls both in turn. An exception in either starts `ending` afresh, so it must do no harm twice."""
    try:
        action()
        ending()
    except BaseException:
        ending()
        raise


def to_the_end(action: Callable[[], object]) -> None:
    """Once begun, `action` is completed in spite of an interruption. It must do no harm twice."""
    with_ending(lambda: None, action)
