"""Failures that a person can act on. Each message names the cause and the fix."""


class QuotadError(Exception):
    exit_code = 1
    http_status = 500

    def fields(self) -> dict[str, str]:
        """As the admin API sends it."""
        return {"error": str(self)}


class BadInput(QuotadError):
    exit_code = 2
    http_status = 400


class Refused(QuotadError):
    http_status = 409


class Forbidden(QuotadError):
    http_status = 403


class NotFound(QuotadError):
    http_status = 404


class NoDaemon(QuotadError):
    exit_code = 3


class Unenforceable(Refused):
    """The policy demands a control that this host or sandbox cannot give."""

    def __init__(self, rule: str, cause: str) -> None:
        super().__init__(f"{rule} cannot be enforced: {cause}")
        self.rule = rule
        self.cause = cause

    def fields(self) -> dict[str, str]:
        return super().fields() | {"rule": self.rule, "cause": self.cause}
