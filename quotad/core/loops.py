"""Noticing that a session keeps making the same calls.

A whole request is counted each time that it recurs in the window, which covers A, A, A and cycles of any length. A
step, which is a tool's call with its result, recurs in honest work too (`git status` between edits), so steps are
counted only since the last one that was new.
"""

from collections import Counter, deque
from typing import NamedTuple

MOST_REMEMBERED = 2048


class Fingerprint(NamedTuple):
    whole: str | None = None
    step: str | None = None


class Loops:
    def __init__(self) -> None:
        self._calls: deque[tuple[float, Fingerprint]] = deque()
        self._in_window: Counter[str] = Counter()
        self._since_new: Counter[str] = Counter()

    def repeats(self, call: Fingerprint, now: float, span: float) -> int:
        """How many times it would have been made, this time included."""
        while self._calls and (self._calls[0][0] <= now - span or len(self._calls) > MOST_REMEMBERED):
            self._uncount(self._calls.popleft()[1])
        steps = min(self._since_new[call.step], self._in_window[call.step]) if call.step else 0
        return max(self._in_window[call.whole] if call.whole else 0, steps) + 1

    def add(self, call: Fingerprint, now: float) -> None:
        if call.step:
            if not self._in_window[call.step]:
                self._since_new.clear()
            self._since_new[call.step] += 1
        if any(call):
            self._calls.append((now, call))
            self._in_window.update(filter(None, call))

    def take_back(self, call: Fingerprint) -> None:
        """It failed, so trying it again is no repeat."""
        for back, (_, made) in enumerate(reversed(self._calls), 1):
            if made == call:
                del self._calls[-back]
                self._uncount(call)
                if call.step and self._since_new[call.step]:
                    self._since_new[call.step] -= 1
                return

    def _uncount(self, call: Fingerprint) -> None:
        for key in filter(None, call):
            self._in_window[key] -= 1
            if not self._in_window[key]:
                del self._in_window[key]
