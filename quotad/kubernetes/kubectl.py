#!/usr/bin/env python3
"""Run an on-call command on the node that has a session, under your own Kubernetes RBAC.

Usage: kubectl quotad [-n NAMESPACE] [--context NAME] [--node NODE] COMMAND SESSION [ARG]...

COMMAND is status, explain, events, pause, resume, terminate, close, override or withdraw.
NAMESPACE is quotad's own, by default `quotad`. With --node, SESSION may be left out, and drill, spend,
proposals, approve, deny and settle work too.
"""
# This file stands alone, so that it can be copied to a laptop. It runs on Python 3.9 or later.

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

_AT_ONCE = 16
_BAD_INPUT, _NO_DAEMON = 2, 3


def _fail(message: str, code: int = 1) -> NoReturn:
    print(f"quotad: {message}", file=sys.stderr)
    sys.exit(code)


class Cluster:
    def __init__(self, namespace: str, context: str | None) -> None:
        self._kubectl = ["kubectl", *([f"--context={context}"] if context else [])]
        self._namespace = namespace
        self._user = self._ask("auth", "whoami")["status"]["userInfo"]["username"]
        pods = self._ask("get", "pods", f"-n{namespace}", "-lapp.kubernetes.io/component=quotad-daemon")["items"]
        self.daemons: dict[str, str] = {pod["spec"].get("nodeName"): pod["metadata"]["name"] for pod in pods}

    def _ask(self, *arguments: str) -> Any:
        done = subprocess.run([*self._kubectl, *arguments, "-ojson"], capture_output=True, text=True)
        return json.loads(done.stdout) if done.returncode == 0 else _fail(done.stderr.strip(), _NO_DAEMON)

    def run(self, node: str, *arguments: str, quietly: bool = False) -> subprocess.CompletedProcess[str]:
        """The chart's admission policy checks that the user who is named is the one who calls."""
        inside = ["exec", f"-n{self._namespace}", self.daemons[node], "-cenforcer", "--"]
        command = ["env", f"QUOTAD_ON_BEHALF_OF={self._user}", "quotad", *arguments]
        return subprocess.run([*self._kubectl, *inside, *command], capture_output=quietly, text=True)

    def nodes_with(self, session: str) -> list[str]:
        """Its pods say where it is. Once they are gone, every node is asked."""
        pods = self._ask("get", "pods", f"-n{session.partition('/')[0]}")["items"]
        mark = {"type": "QuotadHeld", "message": f"session {session}"}.items()
        ours = [pod for pod in pods if any(mark <= each.items() for each in pod["status"].get("conditions", ()))]
        if nodes := {pod["spec"]["nodeName"] for pod in ours} & self.daemons.keys():
            return sorted(nodes)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = list(pool.map(lambda node: self.run(node, "status", session, quietly=True), self.daemons))
        nodes = {node for node, answer in zip(self.daemons, answers) if answer.returncode == 0}
        for answer in answers if not nodes else ():
            if "there is no session" not in answer.stderr:
                _fail(answer.stderr.strip(), _NO_DAEMON)
        return sorted(nodes)


def main() -> None:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    parser.add_argument("-n", "--namespace", default="quotad")
    parser.add_argument("--context")
    parser.add_argument("--node")
    options, arguments = parser.parse_known_args()
    session = arguments[1] if len(arguments) > 1 and "/" in arguments[1] else None
    if not (arguments and (session or options.node)):
        _fail(f"give a command and a session such as agents/job/build, or --node\n\n{__doc__}", _BAD_INPUT)
    cluster = Cluster(options.namespace, options.context)
    if not cluster.daemons or (options.node and options.node not in cluster.daemons):
        _fail(f"no daemon runs{f' on {options.node}' * bool(options.node)} in {options.namespace}; give -n", _NO_DAEMON)
    nodes = [options.node] if options.node else cluster.nodes_with(session or "")
    codes = []
    for node in nodes or _fail(f"no node has a session {session!r}"):
        print(f"On {node}:", file=sys.stderr, flush=True)
        codes.append(cluster.run(node, *arguments).returncode)
    sys.exit(max(codes))


if __name__ == "__main__":
    main()
