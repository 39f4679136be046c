"""The shipped rules and dashboard, against promtool and a real Prometheus that scrapes a real daemon."""

import json
import re
import time

from tests.lab.daemon import HAIR_TRIGGER
from tests.lab.providers import Caller, Provider
from tests.lab.services import Prometheus, free_port
from tests.lab.traffic import try_connect
from tests.lab.vm import CHECKOUT
from tests.lab.world import PRIVATE, eventually, sh

SHIPPED = CHECKOUT / "deploy/helm/monitoring"


def test_each_rule_fires_when_it_should():
    assert "SUCCESS" in sh("promtool test rules tests/kernel/rules_test.yaml")


def test_every_query_finds_data_and_the_metrics_pass_lint(own_daemon, world, new_box, owner, closing, tmp_path):
    port, prober, tripped = free_port(), new_box(), new_box()
    outside = {"receivers": {"owner": owner.settings}, "upstreams": closing(Provider(world.internet)).settings}
    daemon = own_daemon(metrics_listen=f"127.0.0.1:{port}", drill_every="1h", **outside)
    daemon.start().define("trial", mode="observe")
    prometheus = closing(Prometheus(tmp_path, port, SHIPPED / "rules.yaml"))
    daemon.attach("a-prober", prober, signals={"request_burst": {"above": 1}}, gateway={"upstreams": ["openai"]})
    assert Caller(prober).dime().code == "ok"
    daemon.attach("a-tripper", tripped, **HAIR_TRIGGER)
    for _ in range(3):
        try_connect(prober, PRIVATE[4], 22)
    daemon.trip("a-tripper", tripped)

    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [each.replace("$instance", ".*").replace("$__rate_interval", "1m") for each in queries]
    for query in queries + re.findall(r"quotad_\w+", (SHIPPED / "rules.yaml").read_text()):
        print(query)
        eventually(lambda query=query: prometheus.query(query) or time.sleep(0.2), 30)

    metrics = daemon.client.call("GET", "/metrics")
    sh("promtool check metrics", input=metrics)
    assert "a-prober" not in metrics
    assert "a-tripper" not in metrics
    assert prometheus.query("ALERTS") == []
