"""Alerts, as their receivers saw them."""

import json
import sys
import threading
import time

import pytest

from quotad import __version__
from quotad.errors import Refused
from tests.lab.boxes import Sleepers
from tests.lab.daemon import HAIR_TRIGGER
from tests.lab.receivers import ROUTING_KEY, Owner, Slack
from tests.lab.services import StandIn, free_port
from tests.lab.traffic import settle
from tests.lab.world import eventually, sh


@pytest.fixture
def slack(world, closing):
    return closing(Slack())


def settings_of(**receivers):
    return {name: receiver.settings for name, receiver in receivers.items()}


def test_a_trip_is_one_incident_with_the_whole_story(
    own_daemon, new_box, alertmanager, pagerduty, slack, owner, closing
):
    receivers = settings_of(am=alertmanager, oncall=pagerduty, chat=slack, owner=owner)
    daemon = own_daemon(receivers=receivers, issuers={"ours": closing(Owner({"revoked": True})).settings}).start()
    box, labels = new_box(), {"profile": "job", "app.kubernetes.io/name": "<!channel> & <http://a.test|b>"}
    daemon.define("job", **HAIR_TRIGGER)
    daemon.client.attach("job", labels=labels, **box.target)
    daemon.client.add_credential("job", "ours", "x", name="database")

    daemon.trip("job", box)

    (page,), (message,) = eventually(lambda: pagerduty.pages), eventually(lambda: slack.messages)
    (told,) = eventually(lambda: owner.data("trip.firing"))
    assert page["summary"] == "session job was paused by budgets.connections: used 0 of 0 on node-1"
    assert (told["retry"], told["session"], told["labels"], told["limit"]) == (False, "job", labels, 0)
    assert "<" not in message
    assert "&lt;!channel&gt; &amp;" in message
    (alert,) = eventually(lambda: alertmanager.alerts(alertname="QuotadTrip", session="job", node="node-1"))
    assert alert["labels"]["label_app_kubernetes_io_name"] == labels["app.kubernetes.io/name"]
    for text in (json.dumps(page), message, alert["annotations"]["description"]):
        for part in ("cut: done", "pause ", "database at ours", "policy.yaml:", "quotad explain job", "quotad resume"):
            assert part in text
        assert __version__ in text
    assert told["version"] == __version__

    retry = new_box()
    for _ in range(3):
        with pytest.raises(Refused):
            daemon.attach("job", retry)
    eventually(lambda: "repeats: 3" in alertmanager.alerts()[0]["annotations"]["description"])
    assert "database at ours: revoked" in alertmanager.alerts()[0]["annotations"]["description"]
    assert len(alertmanager.alerts()) == 1

    for command in told["next_commands"][1:3]:
        assert daemon.cli(*command.split()[1:]).returncode == 0
    eventually(lambda: not (alertmanager.alerts() or pagerduty.open) and len(slack.messages) == 2)
    assert slack.messages[1].startswith("[resolved] session job")
    assert (len(pagerduty.pages), owner.kinds) == (1, {"trip.firing": 1, "trip.resolved": 1})
    for secret in (ROUTING_KEY, "slack-secret-path", owner.settings["secret"]):
        assert secret.encode() not in daemon.everything_kept()


def test_alerts_are_routed_by_severity_and_label(own_daemon, new_box, pagerduty, closing):
    ours, theirs = closing(Owner()), closing(Owner())
    receivers = settings_of(oncall=pagerduty, ours=ours) | {
        "theirs": theirs.settings | {"match": {"profile": "theirs"}}
    }
    daemon = own_daemon(receivers=receivers).start()
    daemon.attach("near", new_box(), budgets={"wall_time": "1m"}, breaker={"warn_at": "0.1%"})
    daemon.attach("watched", new_box(), mode="observe", budgets={"wall_time": "10ms"}, breaker={"warn_at": "100%"})
    daemon.attach("theirs", box := new_box(), **HAIR_TRIGGER)
    sh(f"nft delete table inet {daemon.table}")
    daemon.trip("theirs", box)

    eventually(lambda: len(ours.kinds) == 4 and theirs.kinds and pagerduty.pages)
    assert set(ours.kinds) == {"budget.firing", "would_trip.firing", "node.firing", "trip.firing"}
    assert (theirs.kinds, len(pagerduty.pages)) == ({"trip.firing": 1}, 1)


def test_a_rejected_policy_alerts_until_it_is_mended(own_daemon, owner):
    daemon = own_daemon(receivers=settings_of(owner=owner)).start()
    daemon.policy.write_text("version: 1\n")
    assert "profiles" in eventually(lambda: owner.data("node.firing"))[0]["details"][0]
    daemon.write_policy()
    eventually(lambda: owner.data("node.resolved"))


def test_a_storm_of_500_trips_is_summarised_and_each_owner_is_told(own_daemon, pagerduty, alertmanager, owner, closing):
    receivers = settings_of(oncall=pagerduty, am=alertmanager, owner=owner)
    daemon = own_daemon(receivers=receivers).start()
    daemon.define("job", budgets={"wall_time": "1ms"}, breaker={"warn_at": "100%"})
    jobs = closing(Sleepers(500))
    for number, pid in enumerate(jobs.pids):
        daemon.client.attach(f"job-{number}", pid=pid, profile="job")

    eventually(lambda: owner.kinds["trip.firing"] == 500, 30)
    (storm,) = eventually(
        lambda: [each for each in alertmanager.alerts() if "490 more" in each["annotations"]["summary"]]
    )
    assert (storm["labels"]["alertname"], len(alertmanager.alerts()), len(pagerduty.pages)) == ("QuotadStorm", 11, 11)
    assert all("frozen 1" in (cgroup / "cgroup.events").read_text() for cgroup in jobs.cgroups)

    daemon.kill()
    daemon.start()
    for number in range(500):
        daemon.client.command(f"job-{number}", "close", "a test")
    eventually(lambda: not (pagerduty.open or alertmanager.alerts()) and owner.kinds["trip.resolved"] == 500, 30)
    assert len(pagerduty.pages) == 11


def test_a_dead_slow_or_refusing_receiver_holds_up_no_other(own_daemon, box, pagerduty, closing):
    hung, gone, throttled, elsewhere = (closing(Owner()) for _ in range(4))
    hung.answer, gone.answer = lambda request: time.sleep(8), lambda request: (410,)

    def trips_sent_to(receiver):
        return [each for each in receiver.requests if each.json["type"] == "trip.firing"]

    # The alert about the refusals can overtake the trip's, and its text changes with each refusal.
    throttled.answer = lambda request: (
        (429, None, {"Retry-After": 2}) if request in trips_sent_to(throttled)[:1] else (200,)
    )
    moved = closing(StandIn(lambda request: (307, None, {"Location": elsewhere.url})))
    receivers = settings_of(hung=hung, gone=gone, throttled=throttled, oncall=pagerduty)
    receivers["dead"] = {"kind": "slack", "url": f"http://127.0.0.1:{free_port()}/slack-secret-path"}
    receivers["moved"] = hung.settings | {"url": moved.url}
    daemon = own_daemon(receivers=receivers).start()
    daemon.attach("job", box, **HAIR_TRIGGER)

    daemon.trip("job", box)

    eventually(lambda: pagerduty.pages)
    eventually(lambda: len(throttled.taken) == 2)
    first = trips_sent_to(throttled)[0]
    (second,) = [each for each in throttled.taken if each.body == first.body]
    assert "a receiver refused an alert" in str([each.json for each in throttled.taken])
    assert second.at - first.at >= 2
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert first.headers["webhook-signature"] != second.headers["webhook-signature"]
    trips = [trips_sent_to(refusing) for refusing in (gone, moved)]
    assert (list(map(len, trips)), elsewhere.requests) == ([1, 1], [])
    assert "alerts waiting for dead: 2 (Connection refused)" in daemon.cli("status").stdout
    assert 'quotad_outbox_messages{kind="alert",to="dead"} 2' in daemon.client.call("GET", "/metrics")
    assert b"slack-secret-path" not in daemon.everything_kept()


def test_alerts_test_sends_one_through_each_receiver(own_daemon, alertmanager, pagerduty, slack, owner, tmp_path):
    (tmp_path / "key").write_text("not the key\n")
    receivers = settings_of(am=alertmanager, chat=slack, owner=owner)
    receivers["oncall"] = pagerduty.settings | {"routing_key": {"file": "key"}}
    daemon = own_daemon(receivers=receivers, secrets_dir=tmp_path).start()

    done = daemon.cli("alerts", "test", "--json")

    assert done.returncode == 1
    assert [each["detail"] for each in json.loads(done.stdout)] == [None, None, None, "HTTP 400"]
    assert alertmanager.alerts(alertname="QuotadTest")
    assert (len(slack.messages), owner.kinds) == (1, {"test.firing": 1})
    (tmp_path / "key").write_bytes(f"\ufeff{ROUTING_KEY}\r\n".encode())
    assert daemon.cli("alerts", "test", "--receiver", "oncall").returncode == 0
    assert len(pagerduty.pages) == 1


def test_an_open_alert_is_kept_alive_and_what_was_refused_is_tried_again(own_daemon, box, alertmanager, owner, closing):
    hurried = """
from quotad.alerts.alertmanager import Alertmanager
from quotad.cli.main import main
from quotad.daemon import paging, revoking
Alertmanager.keep_alive = paging.RETRY_REJECTED_AFTER = revoking.RETRY_REJECTED_AFTER = 0.3
main()"""
    issuer = closing(Owner({"revoked": True}))
    owner.answer = issuer.answer = lambda request: (403,)
    daemon = own_daemon(receivers=settings_of(manager=alertmanager, owner=owner), issuers=settings_of(ours=issuer))
    daemon.start([sys.executable, "-c", hurried]).attach("job", box, **HAIR_TRIGGER)
    daemon.client.add_credential("job", "ours", "x")
    daemon.trip("job", box)
    eventually(lambda: owner.requests and issuer.requests)

    owner.answer, issuer.answer = owner.receive, issuer.receive

    eventually(lambda: owner.data("trip.firing") and issuer.data("credential.revoke"))
    ends = set()
    eventually(
        lambda: (
            ends.update(each["endsAt"] for each in alertmanager.alerts(rule="budgets.connections")) or len(ends) > 5
        ),
        10,
    )


def test_a_page_does_not_wait_behind_warnings(own_daemon, new_box, owner):
    daemon, box, answering = own_daemon(receivers={"owner": owner.settings}).start(), new_box(), threading.Semaphore(0)
    daemon.attach("miner", box, **HAIR_TRIGGER)
    owner.answer = lambda request: answering.acquire(timeout=60) and owner.receive(request)
    daemon.define("near", budgets={"wall_time": "1m"}, breaker={"warn_at": "0.1%"})
    for number in range(20):
        daemon.client.attach(f"near-{number}", profile="near", **new_box().target)
    eventually(lambda: daemon.count("warning") == 20)
    daemon.trip("miner", box)
    settle()
    in_flight = len(owner.requests)

    answering.release()

    eventually(lambda: len(owner.requests) > in_flight)
    answering.release(100)
    assert in_flight < 20
    assert owner.requests[in_flight].json["type"] == "trip.firing"
    eventually(lambda: len(owner.data("budget.firing")) == 20)
