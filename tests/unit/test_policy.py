import json
import time
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from quotad.errors import BadInput, Refused
from quotad.policy.loading import load_policy, parse_policy, to_yaml
from quotad.policy.schema import Policy

SHIPPED = sorted(Path("policies").glob("*.yaml"))
CODING = Path("policies/coding-agent.yaml").read_text()


def read(text):
    return parse_policy(text if isinstance(text, bytes) else text.encode(), "p.yaml").policy


def with_line(line):
    return f"version: 1\nprofiles:\n  - name: a\n    {line}\n"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_policies_fit_the_schema_and_survive_being_shown(path):
    policy = load_policy(path).policy
    for data in (YAML().load(path), policy.as_written()):
        jsonschema.validate(json.loads(json.dumps(data)), Policy.model_json_schema())
    assert read(to_yaml(policy.as_written())) == policy


@pytest.mark.parametrize(
    "saved",
    [
        CODING.replace("\n", "\r\n").encode(),
        CODING.encode("utf-8-sig"),
        CODING.encode("utf-16"),
        f"---\n{CODING}...\n".encode(),
        CODING.replace("\n", "  \n").rstrip().encode(),
        CODING.replace("budgets:", "Budgets:").replace("pause ", "PAUSE ").replace("pypi.org", "PyPI.org.").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "markers", "spaces", "case"],
)
def test_a_file_as_people_save_it_reads_the_same(saved):
    assert read(saved) == read(CODING)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("budgest: {cpu_time: 1m}", "did you mean budgets"),
        ("budgets: {api_usd: €5}", "not in US dollars"),
        ("signals: {port_scan: {per: 100ms}}", "less than 1s"),
        ("signals: {sustained_cpu: {above: 90}}", "80%"),
        ("signals: {file_burst: {for: 1m}}", "no such key"),
        ("name: b", "already set on line 3"),
        ("limits: {cpu: 1, CPU: 2}", "already set"),
        ("limits:", "is empty"),
        ("limits: {memory: ~}", "is empty"),
        ("limits: {memory: 512m}", "512Mi"),
        ("limits: {pids: 0}", "leave the key out"),
        ("limits: [cpu]", "key: value"),
        ("budgets: {cpu_time: -1m}", "negative"),
        ("mode: audit", "'enforce' or 'observe'"),
        ("mode: !!python/object:os.system x", "'enforce' or 'observe'"),
        ("network: {allow: [*.example.com]}", "quotes"),
        ("network: {allow: ['https://pypi.org/simple']}", "write 'pypi.org'"),
        ("network: {allow: ['*']}", "write `public`"),
        ("network: {allow: [10.0.0.0/8]}", "allow_private"),
        ("network: {allow: [203.0.113.7/24]}", "ambiguous"),
        ("network: {allow: ['2130706433']}", "not an address"),
        ("network: {allow: ['pypi.org:70000']}", "not a port"),
        ("network: {allow: [{to: pypi.org, protocol: udp}]}", "only over TCP"),
        ("network: {allow_private: [proxy.internal]}", "takes addresses"),
        ("network: {inbound: [{from: a.test}]}", "cannot be known by name"),
        ("\tmode: observe", "tabs"),
    ],
)
def test_a_fault_is_given_with_file_line_and_fix(line, advice):
    with pytest.raises(BadInput, match=rf"^p\.yaml:4: .*{advice.replace('*', '.')}"):
        read(with_line(line))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("version: 2\nprofiles: [{name: a}]", "version 1"),
        ("version: 1\nprofiles: []", "no profiles"),
        (with_line("") + "  - name: a\n", "two profiles"),
        (with_line("") + "  - {name: b, match: {tier: free}}\n", "can never match"),
        (with_line("") + "---\nversion: 1", "second YAML document"),
        ("```yaml\nversion: 1\n```", "remove the ``` lines"),
        ("version:\u00a01\nprofiles: []", ":1: .*no-break space"),
        ("#" * 3_000_000, "over 256 KiB"),
        ("[" * 100_000, "nested more than"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(40)), "aliases expand"),
        (b"version: 1\n# caf\xe9\n", "save the file as UTF-8"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_hostile_or_senseless_file_is_refused_quickly(content, cause):
    started = time.process_time()
    with pytest.raises(BadInput, match=cause):
        read(content)
    assert time.process_time() - started < 5


def test_anchors_share_settings_between_profiles():
    first, second = read(with_line("limits: &l {cpu: 1, pids: 9}") + "  - {name: b, limits: {<<: *l, cpu: 2}}").profiles
    assert (first.limits.cpu, second.limits.cpu, second.limits.pids) == (1, 2, 9)


def test_the_first_matching_profile_wins_and_none_refuses():
    policy = read(with_line("match: {tier: free, Team: no}") + "  - {name: b, match: {tier: free}}")
    assert policy.select({"tier": "free", "Team": "no", "more": "x"}).name == "a"
    assert policy.select({"tier": "free"}).name == policy.select({}, "b").name == "b"
    with pytest.raises(Refused, match="choose one of a, b"):
        policy.select({})


@given(st.integers(0, len(CODING)), st.integers(0, 20), st.text(":-[]{}*&!|>'\"#%@?\n\t ,.a1\0\u2028", max_size=5))
def test_a_damaged_file_is_a_policy_or_a_message(start, length, inserted):
    with suppress(BadInput):
        assert read(CODING[:start] + inserted + CODING[start + length :]).profiles
