"""The daemon's log: one JSON object to a line, on standard error."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

_log = logging.getLogger("quotad")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {**getattr(record, "details", {"logger": record.name}), "event": record.getMessage()}
        line |= {
            "level": record.levelname.lower(),
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
        }
        line |= {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line, default=str)


def start(level: str) -> None:
    """Libraries' warnings take the same form, whatever the level."""
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(_JsonLines())
    _log.setLevel(level.upper())


def write(level: int, event: str, details: dict[str, Any] | None = None, error: BaseException | None = None) -> None:
    _log.log(level, event, extra={"details": details or {}}, exc_info=error)
