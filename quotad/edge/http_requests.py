"""Checking the Host of every request on a plain HTTP connection, with llhttp."""

import re

import httptools

from quotad.policy import names

MAX_HEAD = 1 << 16
_AUTHORITY = re.compile(rb"([^:@/?#]+)(?::\d{0,5})?")
_ABSOLUTE_URL = re.compile(rb"https?://([^/?#]*)(?:[/?#].*)?", re.IGNORECASE | re.DOTALL)


class BadRequest(ValueError):
    def __init__(self, cause: str, name: str | None = None) -> None:
        super().__init__(cause)
        self.name = name


def _host(authority: bytes) -> str | None:
    found = _AUTHORITY.fullmatch(authority.strip())
    return names.wire_name(found[1].decode("latin-1")) if found else None


class RequestChecker:
    """Lets a client's bytes through unchanged, but no byte of a request's head until the whole head has passed.

    Every request must name the same host as the first, as that is whose address was dialled.
    """

    def __init__(self) -> None:
        self.name: str | None = None
        self.wants_websocket = False
        """The first request asked for one. Whether that ends HTTP is up to the server's reply."""
        self._parser = httptools.HttpRequestParser(self)
        self._held_back = bytearray()
        self._in_head = False
        self._requests = 0
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []

    def feed(self, data: bytes) -> bytes:
        """The bytes that may now be forwarded."""
        unparsed = data
        while unparsed:
            try:
                self._parser.feed_data(unparsed)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # Until the server agrees to switch, what follows is HTTP still.
                unparsed = unparsed[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                own = error.__context__
                raise own if isinstance(own, BadRequest) else BadRequest("not valid HTTP/1") from None
        if not self._in_head and not self._held_back and self.name:
            return data
        self._held_back += data
        if self._in_head or not self.name:
            if len(self._held_back) - len(data) > MAX_HEAD:
                raise BadRequest("a head that is too long")
            return b""
        passed, self._held_back = bytes(self._held_back), bytearray()
        return passed

    def on_message_begin(self) -> None:
        self._in_head, self._url, self._headers = True, b"", []

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, key: bytes, value: bytes) -> None:
        if key.lower() in {b"host", b"upgrade", b"content-length", b"transfer-encoding"}:
            if not self._in_head:
                raise BadRequest("a trailer that belongs in the head")
            self._headers.append((key.lower(), value))

    def on_headers_complete(self) -> None:
        hosts = [_host(value) for key, value in self._headers if key == b"host"]
        if len(hosts) != 1 or hosts[0] is None or self._parser.get_method() == b"CONNECT":
            raise BadRequest("not one host name")
        # A server goes by the URL's host where there is one.
        if absolute := _ABSOLUTE_URL.fullmatch(self._url):
            hosts.append(_host(absolute[1]))
        elif not self._url.startswith((b"/", b"*")):
            raise BadRequest("not a path")
        self.name = self.name or hosts[0]
        for host in hosts:
            if host != self.name:
                raise BadRequest("a second host on one connection", host)
        self._requests += 1
        if self._parser.should_upgrade():
            headers = dict(self._headers)
            # llhttp would take the body for the next request, and so lose step with the server.
            if b"transfer-encoding" in headers or headers.get(b"content-length", b"0").strip() != b"0":
                raise BadRequest("an upgrade with a body")
            # With a choice, the server might switch to HTTP/2, whose requests name hosts of their own.
            offers = [value.lower() for key, value in self._headers if key == b"upgrade"]
            self.wants_websocket = self._requests == 1 and offers == [b"websocket"]
        self._in_head = False
