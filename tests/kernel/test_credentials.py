"""Revocation, judged by whether the issuer still accepts the credential."""

import base64
import hashlib
import json
import signal
import time
from urllib.parse import parse_qs

import boto3
import pytest

from quotad.errors import BadInput, Refused
from tests.lab.daemon import HAIR_TRIGGER
from tests.lab.receivers import Owner
from tests.lab.services import StandIn, moto
from tests.lab.world import eventually
from tests.unit.test_docs import examples

TOKEN = "ghs_aTokenThatMustNeverBeWrittenDown"


def ends_as(daemon, session, *states):
    eventually(lambda: daemon.credential_states(session) == list(states))


def test_a_vault_token_and_lease_work_until_the_trip(own_daemon, vault, new_box):
    daemon, box = own_daemon(issuers={"vault": vault.settings}).start(), new_box()
    token, neighbours = vault.new_token(), vault.new_token()
    vault.call("sys/mounts/leased", {"type": "kv"})
    vault.call("leased/database", {"password": "x", "ttl": "1h"})
    lease = {"lease_id": vault.call("leased/database")[1]["lease_id"]}
    daemon.attach("job", box, **HAIR_TRIGGER)
    added = daemon.cli("credentials", "add", "job", "Vault", "--type", "accessor", input=f"{token['accessor']}\r\n")
    assert added.returncode == 0, added.stderr
    daemon.client.add_credential("job", "vault", lease["lease_id"], type="lease", name="database")
    daemon.client.add_credential("neighbour", "vault", neighbours["accessor"], type="accessor")

    daemon.client.command("job", "pause", "a pause by hand revokes nothing")
    daemon.client.command("job", "resume", "a test")
    daemon.define("job", budgets={"wall_time": "1ms"})
    daemon.wait_for_trip("job")
    daemon.define("job", **HAIR_TRIGGER)
    assert daemon.client.command("job", "resume", "nor does an edit")["reissue"] == []
    assert vault.accepts(token)
    assert vault.call("sys/leases/lookup", lease)[0] == 200

    daemon.trip("job", box)

    ends_as(daemon, "job", "revoked", "revoked")
    assert not vault.accepts(token)
    assert vault.call("sys/leases/lookup", lease)[0] == 400
    assert [each["name"] for each in daemon.settle("job")["reissue"]] == ["accessor", "database"]
    assert vault.accepts(neighbours)
    daemon.client.command("neighbour", "close", "done")
    eventually(lambda: not vault.accepts(neighbours))
    assert vault.settings["token"].encode() not in daemon.everything_kept()


def test_only_what_could_be_revoked_is_registered(own_daemon, vault, box):
    daemon = own_daemon(issuers={"vault": vault.settings, "locked-out": vault.settings | {"token": "stale"}}).start()
    token = vault.new_token()
    for issuer, value, kind, error, complaint in [
        ("vault", token["accessor"][1:], "accessor", BadInput, "no such accessor"),
        ("vault", token["client_token"], "accessor", BadInput, "not the token"),
        ("vault", token["accessor"], None, BadInput, "one of accessor, lease"),
        ("vault", "two\nlines", "lease", BadInput, "one line"),
        ("elsewhere", "x", None, BadInput, "declare no issuer"),
        ("locked-out", token["accessor"], "accessor", Refused, "HTTP 403"),
    ]:
        with pytest.raises(error, match=complaint) as raised:
            daemon.client.add_credential("job", issuer, value, type=kind)
        assert token["client_token"] not in str(raised.value)
    assert token["client_token"].encode() not in daemon.everything_kept()

    daemon.attach("job", box, **HAIR_TRIGGER)
    daemon.trip("job", box)
    with pytest.raises(Refused, match="being revoked"):
        daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    eventually(lambda: not vault.accepts(token))


def test_aws_denies_one_role_session_and_never_the_role(own_daemon, closing, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    url = closing(moto()).url
    iam, sts = (boto3.client(name, endpoint_url=url, region_name="us-east-1") for name in ("iam", "sts"))
    role = iam.create_role(RoleName="agents", AssumeRolePolicyDocument="{}")["Role"]
    deny = json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Deny", "Action": "s3:*", "Resource": "*"}]})
    for name in ("quotad-until-1000-abcd", "theirs"):
        iam.put_role_policy(RoleName="agents", PolicyName=name, PolicyDocument=deny)
    daemon = own_daemon(issuers={"aws": {"kind": "aws", "url": url, "roles": ["agents"]}}).start()
    for job in ("first", "second", "innocent"):
        user = sts.assume_role(RoleArn=role["Arn"], RoleSessionName=job)["AssumedRoleUser"]
        daemon.client.add_credential(job, "aws", user["Arn"])
    for arn in (role["Arn"], user["Arn"].replace("agents", "admins"), user["Arn"].replace("innocent", "*")):
        with pytest.raises(BadInput, match="assumed-role/ROLE/SESSION"):
            daemon.client.add_credential("job", "aws", arn)

    for job in ("first", "second"):
        daemon.client.command(job, "terminate", "a test")
        ends_as(daemon, job, "unconfirmed")

    names = iam.list_role_policies(RoleName="agents")["PolicyNames"]
    assert [name for name in names if name in {"theirs", "quotad-until-1000-abcd"}] == ["theirs"]
    policies = [iam.get_role_policy(RoleName="agents", PolicyName=name) for name in names if name != "theirs"]
    statements = [statement for policy in policies for statement in policy["PolicyDocument"]["Statement"]]
    assert {(each["Effect"], each["Action"], each["Resource"]) for each in statements} == {("Deny", "*", "*")}
    denied = sorted(user for each in statements for user in each["Condition"]["StringEquals"]["aws:userid"])
    assert denied == [f"{role['RoleId']}:first", f"{role['RoleId']}:second"]


def test_a_github_token_is_kept_encrypted_through_a_restart_and_erased_after_use(own_daemon, closing):
    live, throttled = {f"Bearer {TOKEN}"}, [(403, {}, {"X-RateLimit-Remaining": 0})]

    def github(request):
        if request.headers["authorization"] not in live:
            return 401, {"message": "Bad credentials"}
        if (request.method, request.path) == ("DELETE", "/installation/token"):
            if throttled:
                return throttled.pop()
            live.clear()
            return (204,)
        return (200, {}) if request.path.startswith("/installation/repositories") else (404,)

    daemon = own_daemon(issuers={"github": {"kind": "github", "url": closing(StandIn(github)).url}}).start()
    with pytest.raises(BadInput, match="does not accept"):
        daemon.client.add_credential("job", "github", "ghs_mistyped")
    daemon.client.add_credential("job", "github", TOKEN)
    assert TOKEN.encode() not in daemon.everything_kept()
    (file,) = daemon.state_dir.glob("tokens/*")
    daemon.kill()

    daemon.start().client.command("job", "close", "done")

    ends_as(daemon, "job", "revoked")
    assert not live
    eventually(lambda: not file.exists())
    assert TOKEN.encode() not in daemon.everything_kept()


def test_a_litellm_key_is_blocked_by_its_hash_and_stays_unconfirmed(own_daemon, closing):
    kept, deleted = (hashlib.sha256(key).hexdigest() for key in (b"sk-job-key", b"sk-deleted"))
    keys = {kept: "active", deleted: "active"}

    def litellm(request):
        path, _, asked = request.path.partition("?key=")
        if request.headers["authorization"] != "Bearer sk-admin" or path not in ("/key/info", "/key/block"):
            return (403,)
        if (key := asked or request.json["key"]) not in keys:
            return 404, {"error": {"message": "Key not found in database" if asked else "Key not found."}}
        keys[key] = keys[key] if asked else "blocked"
        return 200, {}

    proxy = closing(StandIn(litellm))
    daemon = own_daemon(issuers={"llm": {"kind": "litellm", "url": proxy.url, "token": "sk-admin"}}).start()
    with pytest.raises(BadInput, match="no such key"):
        daemon.client.add_credential("job", "llm", "sk-mistyped")
    for key in ("sk-job-key", "sk-deleted"):
        daemon.client.add_credential("job", "llm", key)
    del keys[deleted]

    daemon.client.command("job", "close", "done")

    ends_as(daemon, "job", "unconfirmed", "unconfirmed")
    assert keys == {kept: "blocked"}
    assert b"sk-" not in daemon.everything_kept()


def test_oauth_is_confirmed_only_by_introspection_and_honours_retry_after(own_daemon, closing):
    live, busy = {"a b&c", "second"}, [(503, None, {"Retry-After": 1})]

    def server(request):
        if request.headers["authorization"] != "Basic " + base64.b64encode(b"quotad:p%3Aw").decode():
            return (401,)
        (token,) = parse_qs(request.body.decode())["token"]
        if request.path == "/introspect":
            return 200, {"active": token in live}
        if token == "second" and busy:
            return busy.pop()
        live.discard(token)
        return (200,)

    issuer = closing(StandIn(server))
    plain = {"kind": "oauth", "url": f"{issuer.url}/revoke", "client_id": "quotad", "client_secret": "p:w"}
    daemon = own_daemon(issuers={"plain": plain, "full": plain | {"introspection_url": f"{issuer.url}/introspect"}})
    daemon.start().client.add_credential("job", "plain", "a b&c", type="refresh_token")
    daemon.client.add_credential("job", "full", "second", type="access_token")

    daemon.client.command("job", "close", "done")

    ends_as(daemon, "job", "unconfirmed", "revoked")
    assert not live
    first, second = [each.at for each in issuer.requests if each.path == "/revoke" and b"second" in each.body]
    assert second - first >= 1


def test_a_signed_webhook_revokes_the_rest(own_daemon, closing):
    sure, unsure = closing(Owner({"revoked": True})), closing(Owner())
    daemon = own_daemon(issuers={"sure": sure.settings, "unsure": unsure.settings}).start()
    for issuer in ("sure", "unsure"):
        daemon.client.add_credential("job", issuer, "db-user-17", name="database")

    daemon.client.command("job", "close", "done")

    ends_as(daemon, "job", "revoked", "unconfirmed")
    assert sure.data("credential.revoke") == [{"session": "job", "name": "database", "reference": "db-user-17"}]


def test_a_hung_vault_delays_no_pause_and_pages_by_itself(own_daemon, vault, box, pagerduty, closing):
    other, token = closing(Owner({"revoked": True})), vault.new_token()
    issuers = {"vault": vault.settings | {"timeout": "500ms"}, "other": other.settings}
    daemon = own_daemon(issuers=issuers, receivers={"oncall": pagerduty.settings}, revocation_deadline="1s").start()
    daemon.attach("job", box, **HAIR_TRIGGER)
    daemon.client.add_credential("job", "vault", token["accessor"], type="accessor")
    daemon.client.add_credential("job", "other", "x")
    vault.process.send_signal(signal.SIGSTOP)
    try:
        daemon.trip("job", box)
        assert box.frozen
        ends_as(daemon, "job", "pending", "revoked")
        eventually(lambda: len(pagerduty.pages) == 2)
        assert "credential that is not revoked" in pagerduty.pages[1]["summary"]
        started = time.monotonic()
        with pytest.raises(Refused, match=r"still being revoked \(no answer"):
            daemon.settle("job")
        assert time.monotonic() - started > 5
    finally:
        vault.process.send_signal(signal.SIGCONT)

    eventually(lambda: daemon.credential_states("job") == ["revoked", "revoked"], 20)
    assert not vault.accepts(token)
    daemon.settle("job")
    eventually(lambda: not pagerduty.open)


def test_a_refused_revocation_pages_until_someone_forgets_it(own_daemon, pagerduty, closing):
    issuer = closing(Owner())
    issuer.answer = lambda request: (403,)
    daemon = own_daemon(issuers={"ours": issuer.settings}, receivers={"oncall": pagerduty.settings}).start()
    daemon.client.add_credential("job", "ours", "x")
    daemon.client.command("job", "close", "done")
    (page,) = eventually(lambda: pagerduty.pages)

    assert daemon.cli(*page["custom_details"]["next_commands"][-1].split()[1:]).returncode == 0

    assert daemon.credential_states("job") == ["forgotten"]
    eventually(lambda: not pagerduty.open)


def test_the_launcher_in_the_manual_works(own_daemon, vault, box, monkeypatch):
    daemon, token, names = own_daemon(issuers={"vault": vault.settings}).start(), vault.new_token(), {}
    monkeypatch.setenv("QUOTAD_SOCKET", daemon.client.socket_path)
    exec(examples("docs/launchers.md", "python")[0], names)

    assert names["supervise"]("job", box.pid, token["accessor"], lambda: box.run("true"))

    assert box.empty
    eventually(lambda: not vault.accepts(token))
