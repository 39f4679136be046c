"""A secret in the node settings: the value itself, or `{file: PATH}`."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import SecretStr, model_validator

from quotad.outbound.retrying import Unavailable
from quotad.policy.base import Section, scalar


class Secret(Section):
    value: SecretStr | None = None
    file: Path | None = None
    """Read at each use, so that it can be rotated. A relative path starts at QUOTAD_SECRETS_DIR."""

    @model_validator(mode="before")
    @classmethod
    def _from_plain_value(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"value": scalar(given)}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.value is None) == (self.file is None):
            raise ValueError("give the secret itself, or {file: PATH}")
        return self

    def reveal(self) -> str:
        if self.value is not None:
            text = self.value.get_secret_value().strip()
        else:
            path = Path(os.environ.get("QUOTAD_SECRETS_DIR") or "/etc/quotad/secrets") / (self.file or "")
            try:
                text = path.read_text("utf-8-sig", errors="replace").strip()
            except OSError as error:
                raise Unavailable(f"cannot read {path}: {error.strerror}") from None
        if not (text and text.isascii() and text.isprintable()):
            raise Unavailable(f"the secret{f' in {self.file}' if self.file else ''} is not one line of plain text")
        return text
