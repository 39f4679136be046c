"""A stand-in for OpenAI, Anthropic and a plain paid API, and the way to the gateway from a sandbox."""

import http.client
import http.server
import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

import dns.message

from tests.lab.services import Request
from tests.lab.traffic import connect, in_background, listen
from tests.lab.world import PRIVATE, RESOLVER, patient

KEY = "sk-the-real-key-0123456789abcdef"
# A call to `dime` with max_tokens 1000 reserves ten cents, and the stand-in uses all of it.
MODELS = {"dime": {"input": "0", "output": "100"}}


def events(*documents, named=False):
    return [(f"event: {each.get('type')}\n" * named + f"data: {json.dumps(each)}\n\n").encode() for each in documents]


def chat(asked, output):
    usage = {"prompt_tokens": 1000, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": 400}}
    about = {"id": "a", "created": 1, "model": asked["model"]}
    if not asked.get("stream"):
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hello"}}
        return about | {"object": "chat.completion", "choices": [choice], "usage": usage}
    chunks = [about | {"choices": [{"index": 0, "delta": {"content": text}}], "usage": None} for text in ("hel", "lo")]
    chunks += [about | {"choices": [], "usage": usage}] * bool(asked.get("stream_options", {}).get("include_usage"))
    return [*events(*chunks), b"data: [DONE]\n\n"]


def responses(asked, output):
    usage = {"input_tokens": 1000, "output_tokens": output, "input_tokens_details": {"cached_tokens": 400}}
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "hello"}]}
    whole = {"id": "a", "object": "response", "model": asked["model"], "output": [text], "usage": usage}
    if not asked.get("stream"):
        return whole
    started = {"type": "response.created", "response": whole | {"usage": None}}
    delta = {"type": "response.output_text.delta", "delta": "hello"}
    return events(started, delta, {"type": "response.completed", "response": whole}, named=True)


def embeddings(asked, _output):
    return {"data": [{"index": 0, "embedding": [0.5]}], "model": asked["model"], "usage": {"prompt_tokens": 1000}}


def messages(asked, output):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 400, "cache_creation_input_tokens": 500}
    whole = {"id": "a", "type": "message", "role": "assistant", "model": asked["model"], "content": []}
    if not asked.get("stream"):
        return whole | {"content": [{"type": "text", "text": "hello"}], "usage": usage | {"output_tokens": output}}
    return events(
        {"type": "message_start", "message": whole | {"usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hello"}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": output, "input_tokens": None}},
        {"type": "message_stop"},
        named=True,
    )


APIS = {"completions": chat, "responses": responses, "embeddings": embeddings, "messages": messages}


class Provider:
    """It is at a private address. While `flowing` is clear, a reply waits: whole, or after a stream's first event."""

    def __init__(self, host):
        self.requests, self.override, self.flowing, self.output = [], None, threading.Event(), None
        self.flowing.set()
        self._listener, provider = listen(host), self
        url = f"http://{PRIVATE[4]}:{self._listener.getsockname()[1]}"
        routes = [{"route": "GET /search", "usd": "$0.005"}, {"route": "POST /jobs/*", "usd": "$0.25"}]
        routes.append({"route": "GET /jobs/*", "usd": "0", "polling": True})
        self.settings = {
            "openai": {"kind": "openai", "url": f"{url}/v1", "key": KEY, "models": MODELS},
            "claude": {"kind": "anthropic", "url": url, "key": KEY},
            "search": {"kind": "http", "url": f"{url}/api", "key": KEY, "key_header": "X-Key", "routes": routes},
        }

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def handle_any(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                headers = {key.lower(): value for key, value in self.headers.items()}
                provider.requests.append(request := Request(self.command, self.path, headers, body, 0))
                status, content, headers = (provider.override or provider.answer)(request)
                is_stream = not isinstance(content, dict)
                if not is_stream:
                    provider.flowing.wait(60)
                self.send_response(status)
                kind = "text/event-stream" if is_stream else "application/json"
                for key, value in {"Content-Type": kind, "Transfer-Encoding": "chunked", **headers}.items():
                    self.send_header(key, value)
                self.end_headers()
                for part in content if is_stream else [json.dumps(content).encode()]:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
                    provider.flowing.wait(60)
                self.wfile.write(b"0\r\n\r\n")

            do_GET = do_POST = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        def accept():
            while True:
                in_background(Handler, *self._listener.accept(), self)

        self._thread = in_background(accept)

    def answer(self, request):
        if not any(KEY in value for value in request.headers.values()):
            return 401, {"error": {"message": "no key"}}, {}
        if api := APIS.get(request.path.partition("?")[0].rpartition("/")[2]):
            asked = request.json
            bound = next((asked[key] for key in asked if key.startswith("max_")), 0)
            return 200, api(asked, self.output or bound), {}
        return 200, {"path": request.path}, {}

    def close(self):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return "ok" if self.status < 300 else self.json["error"]["code"]


class Caller:
    """Calls quotad.internal from inside a sandbox."""

    def __init__(self, box, version=4):
        self.box, self._numbers = box, iter(range(10**9))
        with box.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
            asker.settimeout(patient(5))
            asker.sendto(
                dns.message.make_query("quotad.internal", {4: "A", 6: "AAAA"}[version]).to_wire(), (RESOLVER, 53)
            )
            self.address = dns.message.from_wire(asker.recv(512)).answer[0][0].to_text()

    def start(self, path, body=None, method=None, headers=None):
        connection = http.client.HTTPConnection("quotad.internal")
        connection.sock = connect(self.box, self.address, 80, seconds=20)
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with suppress(ConnectionError):
            connection.request(method or ("GET" if body is None else "POST"), path, content, headers or {})
        return connection

    @staticmethod
    def finish(connection):
        response = connection.getresponse()
        reply = Reply(response.status, {key.lower(): value for key, value in response.getheaders()}, response.read())
        connection.close()
        return reply

    def call(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def start_dime(self, **more):
        """No two are the same, unless `messages` is given."""
        prompt = [{"role": "user", "content": f"{self.box.link} {next(self._numbers)}"}]
        return self.start("/openai/chat/completions", {"model": "dime", "max_tokens": 1000, "messages": prompt} | more)

    def dime(self, **more):
        return self.finish(self.start_dime(**more))
