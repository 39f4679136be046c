"""The commands that need no daemon."""

import json
import os
import subprocess
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotad.daemon.settings import load_settings
from quotad.errors import BadInput
from quotad.kernel.meter import dead_end
from quotad.policy import addresses
from quotad.policy.explaining import explain_destination
from quotad.policy.loading import parse_policy
from tests.lab.daemon import QUOTAD

POLICY = b"""version: 1
profiles:
  - name: open
    match: {tier: open}
    network:
      allow: [public]
      allow_private: [169.254.0.0/16, "fd00::/8"]
  - name: watched
    match: {tier: watched}
    mode: observe
  - name: narrow
    network:
      allow:
        - pypi.org
        - "*.example.com:8443"
"""


def quotad(*arguments):
    env = os.environ | {"QUOTAD_SOCKET": "/nonexistent/quotad.sock"}
    return subprocess.run([QUOTAD, *map(str, arguments)], capture_output=True, text=True, env=env)


def allowed(destination, tier):
    return explain_destination(parse_policy(POLICY, "p"), {"tier": tier}, None, destination, "tcp")["allowed"]


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_bytes(POLICY)
    return tmp_path / "policy.yaml"


@pytest.mark.parametrize("tier", ["open", "watched", "narrow"])
def test_no_profile_opens_a_metadata_address_in_any_spelling(tier):
    """Checked offline: nothing is ever sent to these."""
    spellings = [*map(str, addresses.metadata_addresses()), "::ffff:169.254.169.254"]
    assert not [each for each in spellings if allowed(f"[{each}]:80", tier)]


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "0.0.0.0", "10.1.2.3", "100.64.0.1", "172.31.0.1", "224.0.0.1", "255.255.255.255", "::1", "fe80::1",
     "ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "2001:0:a00:1::"],
)  # fmt: skip
def test_public_leaves_out_private_addresses(address):
    assert not allowed(f"[{address}]:443", "open")
    assert allowed("203.0.113.7:443", "open")


@given(st.ip_addresses(v=4))
def test_nat64_is_as_private_as_what_it_carries(address):
    assert addresses.is_private(addresses.through_nat64(address)) == addresses.is_private(address)


@given(st.ip_addresses())
def test_a_sealed_packet_goes_nowhere_and_keeps_its_checksum(address):
    assert dead_end(address).is_multicast
    assert int(dead_end(address)) % 0xFFFF == int(address) % 0xFFFF


@pytest.mark.parametrize(
    ("destination", "code"),
    [("PyPI.org.:443", 0), ("a.example.com:8443", 0), ("pypi.org:22", 1), ("example.com:8443", 1), ("pypi.org", 2)],
)
def test_explain_exits_with_the_verdict(policy, destination, code):
    assert quotad("policy", "explain", policy, destination).returncode == code


def test_explain_names_the_line(policy):
    assert f"{policy}:14" in quotad("policy", "explain", policy, "pypi.org:443").stdout


def test_check_show_and_schema(policy):
    assert json.loads(quotad("policy", "check", policy, "--json").stdout)["profiles"] == ["open", "watched", "narrow"]
    shown = quotad("policy", "show", policy).stdout
    assert parse_policy(shown.encode(), "shown").policy == parse_policy(POLICY, "p").policy
    assert "profiles" in json.loads(quotad("policy", "schema").stdout)["properties"]


def test_failures_have_their_exit_codes_and_no_traceback(tmp_path):
    for arguments, code in [(("policy", "check", tmp_path), 2), (("policy", "show", "none"), 2), (("status",), 3)]:
        done = quotad(*arguments, "--json")
        assert (done.returncode, done.stderr) == (code, f"quotad: {json.loads(done.stdout)['error']}\n")


def test_settings_come_from_the_environment_then_the_file(tmp_path, monkeypatch):
    file = tmp_path / "settings.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfLease: 90 s\r\nresolvers: [192.0.2.53]\r\nmax_sandboxes: 5\r\nmetrics_listen: off\r\n"
    )
    monkeypatch.setenv("QUOTAD_SETTINGS_FILE", str(file))
    monkeypatch.setenv("QUOTAD_MAX_SANDBOXES", "7")
    settings = load_settings()
    assert (settings.lease, settings.max_sandboxes, settings.metrics_listen) == (90, 7, None)
    assert settings.resolvers == [ip_address("192.0.2.53")]

    file.write_text("log_level: info\nleese: 2m\n")
    with pytest.raises(BadInput, match=r"settings\.yaml:2: .*did you mean lease"):
        load_settings()
