"""A sandbox's side of DNS and the web."""

import os
import ssl
from contextlib import suppress

import dns.message
import dns.query

from tests.lab.world import RESOLVER, patient

KIND = {4: "A", 6: "AAAA"}


def clean_environment(**more):
    """With no proxy or registry settings of the machine's."""
    return {"PATH": os.environ["PATH"], **{key: str(value) for key, value in more.items()}}


def ask(host, name, kind="A", server=RESOLVER, over=dns.query.udp):
    with host.inside():
        return over(dns.message.make_query(name, kind), server, timeout=patient(2))


def addresses_in(reply):
    return [record.to_text() for records in reply.answer for record in records]


def curl(box, site, url, options=""):
    """What it fetched, or None."""
    code, printed = box.run(f"curl -sSf -m 10 --cacert {site.certificate} {options} '{url}'", env=clean_environment())
    return None if code else printed


def client_hello(name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def request(host, path="/", extra=""):
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{extra}\r\n".encode()


def read_until(connection, ending):
    """What arrived before the ending did, or before the connection closed."""
    data = b""
    with suppress(ConnectionError):
        while not data.endswith(ending) and (more := connection.recv(1 << 16)):
            data += more
    return data
