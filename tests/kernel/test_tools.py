"""Real curl, pip, git and npm, with no proxy settings, against the lab's own servers."""

import json
from pathlib import Path

import pytest

from quotad.policy.loading import load_policy, parse_policy
from tests.lab import registries
from tests.lab.asking import clean_environment, curl
from tests.lab.registries import NPM, PIP
from tests.lab.traffic import try_connect
from tests.lab.world import METADATA, OTHER_PUBLIC, PRIVATE

TOOLS = {
    "pip": (f"{PIP} sample", "packages/sample/part0.py"),
    "npm": (f"{NPM} sample", "node_modules/sample/part0.js"),
    "git": ("git clone -q https://github.com/sample.git", "sample/0/part0.txt"),
    "curl": ("curl -sSfO https://pypi.org/index.html", "index.html"),
}


@pytest.fixture
def works(site, resolver, tmp_path_factory):
    resolver.add(*registries.NAMES)
    for publish in (registries.publish_wheel, registries.publish_npm_package, registries.publish_repository):
        publish(site.folder, "sample")

    def works(box, tool):
        home, (command, result) = tmp_path_factory.mktemp(tool), TOOLS[tool]
        code, printed = box.run(command, cwd=home, env=registries.tool_environment(site, home))
        print(printed)
        return code == 0 and (home / result).exists()

    return works


def test_pip_works_and_nothing_else_does(daemon, session, box, site, works):
    daemon.attach(session, box, network={"allow": ["pypi.org", "*.pythonhosted.org"]})
    assert [tool for tool in TOOLS if works(box, tool)] == ["pip", "curl"]
    assert site.hosts_served == {"pypi.org", "files.pythonhosted.org"}


def test_every_tool_works_under_the_shipped_coding_policy(daemon, session, box, works):
    (profile,) = load_policy(Path("policies/coding-agent.yaml")).policy.profiles
    daemon.attach(session, box, network=profile.network.as_written())
    assert [tool for tool in TOOLS if works(box, tool)] == list(TOOLS)
    assert not daemon.events(session, "denied")


def test_names_work_under_run(daemon, session, site):
    daemon.define(session, network={"allow": ["allowed.test"]})
    fetch = "curl -sk https://allowed.test/; curl -sk https://other.test/; echo $?"
    settings = {key: value for key, value in daemon.env.items() if key.startswith("QUOTAD_")}
    for way in (["--profile", session], ["--profile", session, "--policy", daemon.policy]):
        assert (
            daemon.cli("run", *way, "--", "sh", "-c", fetch, env=clean_environment(**settings)).stdout == "hello\n6\n"
        )


def test_an_observed_run_suggests_the_policy_that_it_needs(daemon, session, new_box, site, resolver, receiver, works):
    resolver.add("allowed.test", addresses=OTHER_PUBLIC)
    observed, held = new_box(), new_box()
    daemon.attach(session, observed, mode="observe")
    assert works(observed, "pip")
    assert curl(observed, site, "https://allowed.test:8443/")
    for address in (PRIVATE[4], METADATA[4]):
        try_connect(observed, address, receiver.port)

    suggested = daemon.cli("policy", "suggest", session).stdout

    body = "".join(f"  {line}\n" for line in suggested.splitlines())
    (profile,) = parse_policy(f"version: 1\nprofiles:\n- name: x\n{body}".encode(), "suggested").policy.profiles
    assert profile.network.as_written() == {
        "allow": ["allowed.test:8443", "files.pythonhosted.org", "pypi.org"],
        "allow_private": [f"{PRIVATE[4]}:{receiver.port}"],
        "inbound": [],
    }
    assert METADATA[4] in json.dumps(json.loads(daemon.cli("policy", "suggest", session, "--json").stdout)["left_out"])
    daemon.attach(f"{session}-enforced", held, network=profile.network.as_written())
    assert works(held, "pip")
