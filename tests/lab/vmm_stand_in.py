"""A stand-in for Firecracker or Cloud Hypervisor, neither of which the test machines can install.

Its guest is a thread that computes, and appends to FOLDER/progress. If FOLDER/fault says hang, fail, lie or
garble, then so it does. Usage: vmm_stand_in.py KIND FOLDER
"""

import hashlib
import http.server
import json
import os
import socketserver
import sys
import threading
import time
from pathlib import Path

kind, folder = sys.argv[1], Path(sys.argv[2])
running, shown = threading.Event(), {"state": "Running"}


def guest():
    with (folder / "progress").open("ab", buffering=0) as progress:
        while running.wait():
            # This lets go of the interpreter, so that the API can answer meanwhile.
            progress.write(hashlib.pbkdf2_hmac("sha256", b"", b"", 2000, 1))


def move(state, fault):
    shown["state"] = state
    if fault != "lie":
        running.set() if state == "Running" else running.clear()
    return 204, None


def firecracker(request, body, fault):
    if request == "PATCH /vm" and body in ({"state": "Paused"}, {"state": "Resumed"}) and fault != "fail":
        return move(body["state"].replace("Resumed", "Running"), fault)
    answers = {"GET /": shown, "GET /machine-config": {"vcpu_count": 1, "mem_size_mib": 96}}
    answers["GET /hotplug/memory"] = {"total_size_mib": 1024, "plugged_size_mib": 32}
    return (200, answers[request]) if request in answers else (400, {"fault_message": "The request is not allowed."})


def cloud_hypervisor(request, _body, fault):
    wanted = {"PUT /api/v1/vm.pause": "Paused", "PUT /api/v1/vm.resume": "Running"}.get(request)
    if request == "GET /api/v1/vm.info":
        return 200, shown | {"config": {"memory": {"size": 128 << 20}}, "memory_actual_size": 64 << 20}
    if request == "PUT /api/v1/vmm.shutdown" and not fault:
        threading.Timer(0.01, os._exit, (0,)).start()
        return 200, None
    if wanted in (None, shown["state"]) or fault == "fail":
        return 500, ["Error from API", "invalid transition"]
    return move(wanted, fault)


class Handler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        fault = (folder / "fault").read_text() if (folder / "fault").exists() else ""
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        time.sleep(60 * (fault == "hang"))
        answer = firecracker if kind == "firecracker" else cloud_hypervisor
        status, content = (200, [1]) if fault == "garble" else answer(f"{self.command} {self.path}", body, fault)
        data = b"" if content is None else json.dumps(content).encode()
        self.send_response(status)
        if status != 204:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_PATCH = handle_any

    def log_message(self, *_):
        pass


server = socketserver.ThreadingUnixStreamServer(str(folder / "api.sock"), Handler)
running.set()
threading.Thread(target=guest, daemon=True).start()
server.serve_forever()
