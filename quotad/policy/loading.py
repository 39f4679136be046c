"""From a file to a checked policy, and back to text."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from quotad.policy.document import Document, parse_document, read_bounded
from quotad.policy.schema import Policy


@dataclass(frozen=True)
class LoadedPolicy:
    policy: Policy
    document: Document
    content: bytes
    sha256: str

    def line_of(self, profile: str, *path: str | int) -> int | None:
        """The line of a key within a profile."""
        names = [each.name for each in self.policy.profiles]
        return self.document.line_of(("profiles", names.index(profile), *path)) if profile in names else None


def parse_policy(content: bytes, name: str) -> LoadedPolicy:
    document = parse_document(content, name)
    return LoadedPolicy(document.validate(Policy), document, content, hashlib.sha256(content).hexdigest())


def load_policy(path: Path) -> LoadedPolicy:
    return parse_policy(read_bounded(path), str(path))


def to_yaml(data: Any) -> str:
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()
