"""A PreToolUse hook for Claude Code and Codex. Both run the tool unless it exits with 2 and says why.

This file stands alone, so that it can be copied into a sandbox's image, and imports little, to start quickly.
It runs on Python 3.9 or later.
"""

from __future__ import annotations

import _thread
import json
import os
import socket
import time
import zlib

SECONDS = 10
"""Well within the `timeout` that --print-config gives."""
_MOST_READ = 32 << 20
_LONGEST_COMMAND = 1 << 17
_MOST_SHOWN, _LONGEST_SHOWN = 20, 400
_PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "file_paths", "paths")
_PATCH_MARKS = ("*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: ")


def _block(reason: str) -> None:
    try:
        os.write(2, f"quotad: {reason}\n".encode(errors="replace"))
    finally:
        os._exit(2)


def _watch() -> None:
    """A thread, as a signal's handler would not run while a look-up hangs."""
    time.sleep(SECONDS)
    _block(f"no decision in {SECONDS} s, so the tool is blocked")


def _start_of(value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]} (of {len(text)} characters)"


def describe(payload: bytes) -> dict[str, object]:
    event = json.loads(payload)
    tool, given, folder = event["tool_name"], event["tool_input"], event["cwd"]
    if event["hook_event_name"] != "PreToolUse" or not isinstance(given, dict):
        raise ValueError
    command = given.get("command") or given.get("cmd") or ""
    command = " ".join(command) if isinstance(command, list) else command
    named = {key: each if isinstance(each, list) else [each] for key in _PATH_KEYS if (each := given.get(key))}
    # Some tools' `path` is a line to draw. A file's that is not text is an unknown shape, and fails below.
    paths = [path for key, each in named.items() for path in each if isinstance(path, str) or key != "path"]
    if tool == "apply_patch":
        lines, command = (line.strip() for line in command.splitlines()), ""
        paths += [line.partition(": ")[2] for line in lines if line.startswith(_PATCH_MARKS)]
    if len(command) > _LONGEST_COMMAND:
        _block(f"the command is over {_LONGEST_COMMAND >> 10} KiB; put it in a file")
    # Both where a path says that it leads and where it does.
    whole = [os.path.join(folder, os.path.expanduser(path)) for path in paths]  # noqa: PTH111, PTH118
    resolved = {form(path) for path in whole for form in (os.path.normpath, os.path.realpath)}
    # An agent words a command's description anew each time.
    given = {key: value for key, value in sorted(given.items()) if (tool, key) != ("Bash", "description")}
    asked = json.dumps(given, sort_keys=True).encode()
    digest = f"{len(asked):x}-{zlib.crc32(asked):x}-{zlib.adler32(asked):x}"
    rest = [(key, value) for key, value in given.items() if value != command and value not in paths]
    shown = {key[:100]: _start_of(value) for key, value in rest[:_MOST_SHOWN]}
    shown |= {"(more)": f"{len(rest) - _MOST_SHOWN} parameters"} if rest[_MOST_SHOWN:] else {}
    return {"tool": tool, "paths": sorted(resolved), "command": command, "digest": digest, "shown": shown}


def _ask(host: str, call: dict[str, object]) -> str | None:
    """Why it is blocked, if it is. http.client would take longer to import than all the rest takes to run."""
    body = json.dumps(call).encode()
    with socket.create_connection((host.encode(), 80)) as connection:  # type: ignore[arg-type]
        connection.sendall(b"POST /v1/tool-calls HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        answer = json.loads(connection.makefile("rb").read(1 << 20).partition(b"\r\n\r\n")[2])
    return None if answer == {"allowed": True} else str(answer["error"]["message"]).removeprefix("quotad: ")


def main(host: str = "quotad.internal") -> None:
    reason: str | None = "the input is not a PreToolUse event, so the tool is blocked"
    try:
        _thread.start_new_thread(_watch, ())
        with open(0, "rb", closefd=False) as given:
            call = describe(given.read(_MOST_READ))
        reason = "no answer from quotad, so the tool is blocked; the agent must run in a sandbox that it holds"
        reason = _ask(host, call)
    finally:
        os._exit(0) if reason is None else _block(reason)


if __name__ == "__main__":
    main()
