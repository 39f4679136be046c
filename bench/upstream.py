"""A provider that answers at once. Usage: python -m bench.upstream PORT"""

import asyncio
import json
import sys

import httptools
import uvloop

from tests.lab.providers import chat

STREAM_EVENTS, STREAM_GAP = 100, 0.05
_WHOLE = json.dumps(chat({"model": "gpt-4o"}, 20)).encode()
_EVENTS = chat({"model": "gpt-4o", "stream": True, "stream_options": {"include_usage": True}}, STREAM_EVENTS)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.streams = transport, httptools.HttpRequestParser(self), False

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, part):
        self.streams = self.streams or b'"stream"' in part[:400] + part[-400:]

    def on_message_complete(self):
        if self.streams:
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            self.send([_EVENTS[0]] * STREAM_EVENTS + _EVENTS[2:] + [b""])
        else:
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(_WHOLE)
            self.transport.write(head + _WHOLE)
        self.streams = False

    def send(self, events):
        if events and not self.transport.is_closing():
            self.transport.write(b"%x\r\n%s\r\n" % (len(events[0]), events[0]))
            asyncio.get_running_loop().call_later(STREAM_GAP * (len(events) > 3), self.send, events[1:])


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "0.0.0.0", int(sys.argv[1]), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
