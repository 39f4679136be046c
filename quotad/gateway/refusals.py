"""Saying no in a provider's own shape, so that its SDK shows why and does not try again."""

from typing import Any, Literal

Code = Literal[
    "bad_request",
    "unpriced",
    "budget_exhausted",
    "not_allowed",
    "needs_approval",
    "not_found",
    "session_stopped",
    "loop_detected",
    "too_large",
    "budget_in_use",
    "too_many_calls",
    "upstream_failed",
    "unavailable",
]
_STATUS: dict[Code, tuple[int, str]] = {
    "bad_request": (400, "invalid_request_error"),
    "unpriced": (400, "invalid_request_error"),
    "budget_exhausted": (402, "billing_error"),
    "not_allowed": (403, "permission_error"),
    "needs_approval": (403, "permission_error"),
    "not_found": (404, "not_found_error"),
    "session_stopped": (403, "permission_error"),
    "loop_detected": (403, "permission_error"),
    "too_large": (413, "request_too_large"),
    "budget_in_use": (429, "rate_limit_error"),
    "too_many_calls": (429, "rate_limit_error"),
    "upstream_failed": (502, "api_error"),
    "unavailable": (503, "api_error"),
}


class Refusal(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _STATUS[code][0]

    @property
    def headers(self) -> dict[str, str]:
        """An upstream that could not be reached is worth the SDK's usual retries."""
        return {} if self.code == "upstream_failed" else {"x-should-retry": "false"}

    def body(self, kind: str | None) -> dict[str, Any]:
        error = {"type": _STATUS[self.code][1], "message": f"quotad: {self}", "code": self.code}
        return {"type": "error", "error": error} if kind == "anthropic" else {"error": error | {"param": None}}
