"""The server name in a TLS ClientHello (RFC 8446 §4.1.2, RFC 6066 §3)."""

from quotad.policy import names

HANDSHAKE = 22
MAX_HELLO = 1 << 15
ACCESS_DENIED_ALERT = bytes((21, 3, 3, 0, 2, 2, 49))
_CLIENT_HELLO = 1
_SERVER_NAME = 0


class BadHello(ValueError):
    pass


def _field(data: bytes, start: int, length_size: int) -> tuple[bytes, int]:
    """A length-prefixed field, and where the next one starts."""
    body = start + length_size
    end = body + int.from_bytes(data[start:body])
    if end > len(data):
        raise BadHello("a field runs past its end")
    return data[body:end], end


class HelloReader:
    """Reassembles the hello, however it is split over packets and records."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._handshake = bytearray()
        self._received = 0

    def feed(self, data: bytes) -> str | None:
        """The name, or None if more is needed."""
        self._unread += data
        self._received += len(data)
        while len(self._unread) >= 5:
            length = int.from_bytes(self._unread[3:5])
            if self._unread[0] != HANDSHAKE or not length:
                raise BadHello("not a handshake record")
            if len(self._unread) < 5 + length:
                break
            self._handshake += self._unread[5 : 5 + length]
            del self._unread[: 5 + length]
            end = 4 + int.from_bytes(self._handshake[1:4])
            if self._handshake[0] != _CLIENT_HELLO or len(self._handshake) > end:
                raise BadHello("not one ClientHello")
            if len(self._handshake) == end:
                return _server_name(bytes(self._handshake[4:]))
        if self._received > MAX_HELLO:
            raise BadHello("too long")
        return None


def _server_name(hello: bytes) -> str:
    position = 2 + 32
    for length_size in (1, 2, 1):  # Session id, cipher suites, compression methods.
        _, position = _field(hello, position, length_size)
    extensions, end = _field(hello, position, 2)
    found, position = [], 0
    while position < len(extensions):
        kind = int.from_bytes(extensions[position : position + 2])
        body, position = _field(extensions, position + 2, 2)
        found += [body] if kind == _SERVER_NAME else []
    # With two names, the server might read the one that was not checked.
    if end != len(hello) or len(found) != 1:
        raise BadHello("not one server name")
    entries, end = _field(found[0], 0, 2)
    host, entries_end = _field(entries, 1, 2)
    name = names.wire_name(host.decode("latin-1"))
    if name is None or entries[0] != 0 or end != len(found[0]) or entries_end != len(entries):
        raise BadHello("not one server name")
    return name
