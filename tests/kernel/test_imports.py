"""The enforcer and the edge import nothing once they serve, by Python's own report of each import."""

import json
import os
import subprocess
import sys

from tests.lab.asking import curl
from tests.lab.daemon import Daemon
from tests.lab.providers import Caller, Provider
from tests.lab.receivers import Owner, Slack
from tests.lab.services import StandIn
from tests.lab.world import eventually

MCP = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
# The real edge, which also marks in its list of imports where it changed user.
EDGE = """
import os, runpy, sys
setresuid = os.setresuid
os.setresuid = lambda *ids: (setresuid(*ids), print("import time: | DROPPED", file=sys.stderr))
runpy.run_module("quotad.edge", run_name="__main__")
"""
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


def imported(log):
    return [line.rpartition("|")[2].strip() for line in log.read_text().splitlines() if line.startswith("import time:")]


def test_a_trip_imports_nothing(world, box, vault, alertmanager, pagerduty, owner, closing):
    slack, github = closing(Slack()), closing(StandIn())
    receivers = {"am": alertmanager, "oncall": pagerduty, "chat": slack, "owner": owner}
    issuers = {"vault": vault.settings, "ours": closing(Owner({"revoked": True})).settings}
    issuers["github"] = {"kind": "github", "url": github.url}
    daemon = closing(Daemon(receivers={name: each.settings for name, each in receivers.items()}, issuers=issuers))
    daemon.env["PYTHONPROFILEIMPORTTIME"] = "1"
    daemon.start().attach("job", box, budgets={"connections": 0}, breaker={"action": "terminate"})
    token = vault.new_token()
    daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    daemon.client.add_credential("job", "ours", "x")
    daemon.client.add_credential("job", "github", "ghs_aTokenThatIsKeptEncrypted")
    # A new daemon has done none of the work of admitting these.
    daemon.kill()
    before = len(imported(daemon.start().log))

    daemon.trip("job", box)

    eventually(lambda: box.empty and not vault.accepts(token) and "DELETE" in {each.method for each in github.requests})
    eventually(lambda: alertmanager.alerts() and pagerduty.pages and slack.messages and owner.data("trip.firing"))
    assert before > 100
    assert imported(daemon.log)[before:] == []


def test_the_edge_imports_nothing_once_it_has_dropped_its_privileges(world, box, site, closing, tmp_path):
    provider = closing(Provider(world.internet))
    daemon = closing(Daemon(start_edge=False, upstreams=provider.settings)).start()
    # As `serve` starts it. `quotad edge` has imported all of this and more.
    arguments = map(str, (daemon.client.socket_path, daemon.edge_uid, os.getpid()))
    with (log := tmp_path / "edge.log").open("w") as file:
        edge = subprocess.Popen([sys.executable, "-I", "-Ximporttime", "-c", EDGE, *arguments], stderr=file)
    edge.close = lambda: (edge.kill(), edge.wait())
    closing(edge)
    eventually(lambda: daemon.count("edge_connected"), 30)
    before = imported(log).index("DROPPED") + 1
    daemon.attach("job", box, network={"allow": ["allowed.test"]}, gateway={"upstreams": ["openai"]})
    caller = Caller(box)

    urls = ("https://allowed.test/", "http://allowed.test/", "https://other.test/")
    assert [curl(box, site, url) for url in urls] == ["hello\n", "hello\n", None]
    assert [caller.dime().code, caller.dime(stream=True).status] == ["ok", 200]
    assert caller.dime(model="gpt-4o").code == "ok"
    assert "propose_action" in json.dumps(caller.call("/mcp", LIST_TOOLS, headers=MCP).json)
    call = {"name": "propose_action", "arguments": {"action": "unknown", "reason": "a test"}}
    assert caller.call("/mcp", LIST_TOOLS | {"method": "tools/call", "params": call}, headers=MCP).json["result"]
    assert caller.call("/v1/tool-calls", b"not JSON").status == 400

    assert before > 100
    assert imported(log)[before:] == []
