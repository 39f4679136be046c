"""The sealed network's resolver and web server."""

import functools
import http.server
import socket
import ssl
import time
from collections import defaultdict
from contextlib import suppress

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.lab.traffic import in_background, listen
from tests.lab.world import PUBLIC, RESOLVER, sh

CERTIFIED = ("allowed.test", "other.test", "*.cdn.test", "pypi.org", "files.pythonhosted.org", "xn--bcher-kva.test")


class Resolver:
    """`zone` gives each name a list of addresses, or the name that it is an alias of."""

    def __init__(self, host):
        self.zone, self.asked, self.ttls = {}, [], defaultdict(int)
        self._socket = host.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((RESOLVER, 53))
        self._thread = in_background(self._serve)

    def add(self, *names, addresses=PUBLIC):
        self.zone |= {name: list(addresses.values()) for name in names}

    def _serve(self):
        while (received := self._socket.recvfrom(4096))[1]:
            self._socket.sendto(self._answer(dns.message.from_wire(received[0])).to_wire(), received[1])

    def _answer(self, query):
        reply, kind = dns.message.make_response(query, recursion_available=True), query.question[0].rdtype
        name = query.question[0].name.to_text(omit_final_dot=True).lower()
        self.asked.append(name)
        while isinstance(target := self.zone.get(name), str):
            reply.answer.append(dns.rrset.from_text(f"{name}.", self.ttls[name], "IN", "CNAME", f"{target}."))
            name = target
        if target is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif found := [each for each in target if kind == (dns.rdatatype.AAAA if ":" in each else dns.rdatatype.A)]:
            reply.answer.append(dns.rrset.from_text_list(f"{name}.", self.ttls[name], "IN", kind, found))
        return reply

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()


def make_certificate(folder):
    names = ",".join(f"DNS:{name}" for name in (*CERTIFIED, "github.com", "registry.npmjs.org"))
    sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab "
        f"-addext 'subjectAltName={names}' -keyout key.pem -out certificate.pem",
        cwd=folder,
    )
    return folder / "certificate.pem"


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        if self.headers["Upgrade"] and self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            self.wfile.write(self.rfile.read(4))
        elif self.path == "/slow":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 30\r\n\r\n")
            for _ in range(30):
                self.wfile.write(b"x")
                time.sleep(0.1)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class Site:
    """One server for every name, on all of a host's addresses. It serves a folder over HTTP and HTTPS."""

    def __init__(self, host, folder):
        self.folder, self.requests, self.hellos = folder, [], []
        self.certificate = make_certificate(folder)
        (folder / "index.html").write_text("hello\n")
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(self.certificate, folder / "key.pem")
        self._tls.sni_callback = lambda _socket, name, _context: self.hellos.append(name)
        self._listeners = {port: listen(host, port) for port in (80, 443, 8443)}
        self._threads = [in_background(self._accept, port) for port in self._listeners]

    @property
    def hosts_served(self):
        return {host for host, _ in self.requests}

    def _accept(self, port):
        while True:
            in_background(self._serve, port, *self._listeners[port].accept())

    def _serve(self, port, connection, caller):
        handle = functools.partial(_Handler, directory=self.folder)
        with connection if port == 80 else self._tls.wrap_socket(connection, server_side=True) as client:
            handle(client, caller, self)

    def close(self):
        for listener, thread in zip(self._listeners.values(), self._threads, strict=True):
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            listener.close()
