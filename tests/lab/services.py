"""Outside systems, on the sealed node's loopback: real ones where they install, and a stand-in for the rest."""

import http.server
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.lab.vm import CHECKOUT, COUNTERPARTS
from tests.lab.world import eventually

WEBHOOK_SECRET = "whsec_bGFiLXNlY3JldC1mb3ItdGVzdHMtb25seQ=="


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def fetch(url, body=None, headers=None):
    """The status, and the JSON if there is any. 0 if nothing answers."""
    data = None if body is None else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, data, headers or {}), timeout=10)
    except urllib.error.HTTPError as error:
        response = error
    except OSError:
        return 0, None
    with response, suppress(ValueError):
        return response.status, json.load(response)
    return response.status, None


class Service:
    def __init__(self, ready_path, command):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        arguments = [str(each).replace("PORT", str(self.port)) for each in command]
        self.process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: time.sleep(0.05) or fetch(self.url + ready_path)[0] == 200, 60)

    def close(self):
        self.process.kill()
        self.process.wait()


class Vault(Service):
    def __init__(self):
        options = ["-dev", "-dev-root-token-id=root", "-dev-no-store-token", "-dev-listen-address=127.0.0.1:PORT"]
        super().__init__("/v1/sys/health", [COUNTERPARTS / "vault", "server", *options, "-dev-leased-kv"])
        # The least that docs/credentials.md says quotad needs.
        policy = (CHECKOUT / "deploy/vault-policy.hcl").read_text()
        eventually(lambda: self.call("sys/policies/acl/quotad", {"policy": policy})[0] == 204)
        self.settings = {"kind": "vault", "url": self.url, "token": self.new_token("quotad")["client_token"]}

    def call(self, path, body=None, token="root"):
        return fetch(f"{self.url}/v1/{path}", body, {"X-Vault-Token": token})

    def new_token(self, policy="default"):
        return self.call("auth/token/create", {"policies": [policy]})[1]["auth"]

    def accepts(self, token):
        return self.call("auth/token/lookup-self", token=token["client_token"])[0] == 200


class Alertmanager(Service):
    def __init__(self, folder, webhook_url=None):
        receiver = {"name": "all", "webhook_configs": [{"url": webhook_url}] if webhook_url else []}
        route = {"receiver": "all", "group_by": ["..."], "group_wait": "0s"}
        (folder / "alertmanager.yaml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
        files = [f"--config.file={folder}/alertmanager.yaml", f"--storage.path={folder}/alertmanager"]
        listen = ["--web.listen-address=127.0.0.1:PORT", "--cluster.listen-address="]
        super().__init__("/-/ready", ["prometheus-alertmanager", *files, *listen])
        self.settings = {"kind": "alertmanager", "url": self.url}

    def alerts(self, **labels):
        return [each for each in fetch(f"{self.url}/api/v2/alerts")[1] if labels.items() <= each["labels"].items()]


class Prometheus(Service):
    def __init__(self, folder, target_port, rules, alertmanager=None):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "quotad", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}],
        }
        if alertmanager:
            config["alerting"] = {
                "alertmanagers": [{"static_configs": [{"targets": [f"127.0.0.1:{alertmanager.port}"]}]}]
            }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        files = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/prometheus"]
        super().__init__("/-/ready", ["prometheus", *files, "--web.listen-address=127.0.0.1:PORT"])

    def query(self, expression):
        status, answer = fetch(f"{self.url}/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status == 200, answer
        return answer["data"]["result"]


def moto():
    return Service("/moto-api/", [Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", "PORT"])


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    at: float
    status: int | None = None

    @property
    def json(self):
        return json.loads(self.body)


class StandIn:
    """`answer` takes a request, and gives a status with an optional body and headers; or None, to hang up."""

    def __init__(self, answer=lambda request: (200,), address="127.0.0.1"):
        self.answer, self.requests, stand_in = answer, [], self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                headers = {key.lower(): value for key, value in self.headers.items()}
                stand_in.requests.append(request := Request(self.command, self.path, headers, body, time.monotonic()))
                if answer := stand_in.answer(request):
                    request.status, content, headers = (*answer, None, None)[:3]
                    with suppress(ConnectionError):
                        self.reply(request.status, content, headers or {})

            def reply(self, status, content, headers):
                data = (
                    content if isinstance(content, bytes) else b"" if content is None else json.dumps(content).encode()
                )
                self.send_response(status)
                for key, value in {"Content-Length": len(data), **headers}.items():
                    self.send_header(key, value)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PUT = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer((address, 0), Handler)
        self._server.socket.listen(1024)
        self.port = self._server.server_port
        self.url = f"http://{address}:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def taken(self):
        return [request for request in self.requests if 200 <= (request.status or 0) < 300]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
