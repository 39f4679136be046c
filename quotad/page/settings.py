"""The `page` section of the node settings."""

from typing import Annotated

from pydantic import BeforeValidator, IPvAnyNetwork

from quotad.outbound.http import WebAddress
from quotad.outbound.secrets import Secret
from quotad.policy.base import OneOrMany, Section
from quotad.policy.network import parse_listen


class Proxy(Section):
    addresses: Annotated[tuple[IPvAnyNetwork, ...], OneOrMany]
    user_header: str


class PageSettings(Section):
    token: Secret
    """What people log in with, and what signs cookies and forms."""
    listen: Annotated[tuple[str, int], BeforeValidator(parse_listen)] = ("127.0.0.1", 9478)
    url: WebAddress | None = None
    """As people reach it. Alerts link to it."""
    proxy: Proxy | None = None
    """A single-sign-on proxy, which then is the only way in."""
