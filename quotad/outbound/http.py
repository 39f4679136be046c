"""One HTTP request to an outside system, with its failures sorted into those to retry and those not to."""

import asyncio
import functools
import json
import os
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Annotated, Any

import aiohttp
from pydantic import AfterValidator, FilePath
from yarl import URL

from quotad.outbound.retrying import Rejected, Unavailable
from quotad.policy.base import Duration, Section

_MOST_READ = 1 << 18


def _check_url(text: str) -> str:
    url = URL(text.strip())
    if url.scheme not in {"http", "https"} or not url.host:
        raise ValueError("not a web address; write one such as https://vault.example.com:8200")
    return text.strip()


WebAddress = Annotated[str, AfterValidator(_check_url)]


@dataclass(frozen=True)
class Reply:
    status: int
    content: bytes

    def field(self, name: str) -> Any:
        """None if the reply is no JSON object, or lacks the field."""
        with suppress(ValueError, AttributeError, RecursionError):
            return json.loads(self.content).get(name)
        return None


def _retry_after(text: str) -> float | None:
    if text.isascii() and text.isdecimal():
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return None


def _cause(error: Exception) -> str:
    """aiohttp's own messages quote the URL, and Slack's URL is its secret."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; if the certificate is from a private CA, set ca_file"
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return f"the request failed ({type(error).__name__})"


@functools.cache
def _client(_loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    # Lanes bound the connections, each its own.
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=True)


async def close_connections() -> None:
    await _client(asyncio.get_running_loop()).close()


@functools.cache
def _trusting(ca_file: os.PathLike[str]) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


class Service(Section):
    """The settings that every outside system has."""

    timeout: Duration = 10.0
    ca_file: FilePath | None = None

    async def request(
        self,
        method: str,
        url: str,
        *,
        expect: Callable[[Reply], bool] = lambda reply: False,
        throttled_for: float = 1,
        **options: Any,
    ) -> Reply:
        """Returns on 2xx and on an expected failure. A redirect is never followed: it could take a token along."""
        try:
            async with _client(asyncio.get_running_loop()).request(
                method,
                url,
                allow_redirects=False,
                ssl=_trusting(self.ca_file) if self.ca_file else True,
                timeout=aiohttp.ClientTimeout(self.timeout),
                **options,
            ) as response:
                try:
                    content = await response.content.readexactly(_MOST_READ)
                except asyncio.IncompleteReadError as whole:
                    content = whole.partial
        except TimeoutError:
            raise Unavailable(f"no answer in {self.timeout:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Unavailable(_cause(error)) from None
        status, wait = response.status, _retry_after(response.headers.get("Retry-After", ""))
        if 200 <= status < 300 or expect(Reply(status, content)):
            return Reply(status, content)
        # GitHub throttles with 403, and Vault's standby nodes answer 412 until they have caught up.
        if status in (408, 412, 429) or status >= 500 or wait is not None:
            raise Unavailable(f"HTTP {status}", wait if wait is not None else throttled_for * (status == 429))
        # That is one installation's quota at GitHub, so it holds back no other message.
        if status == 403 and response.headers.get("X-RateLimit-Remaining") == "0":
            raise Unavailable("HTTP 403: its rate limit is used up")
        advice = "; check quotad's own credentials for it" if status in (401, 403) else ""
        raise Rejected(f"HTTP {status}{advice}", for_good=status in (400, 410))
