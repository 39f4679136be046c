"""Versions that are written in more than one place agree, and the locks have what pyproject.toml asks for."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from quotad import __version__

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())


def test_the_command_the_chart_and_the_changelog_have_one_version():
    assert (
        subprocess.check_output([sys.executable, "-m", "quotad", "--version"], text=True) == f"quotad {__version__}\n"
    )
    assert (
        re.findall(r"^(?:version|appVersion): (.+)", Path("deploy/helm/Chart.yaml").read_text(), re.M)
        == [__version__] * 2
    )
    assert re.search(r"^## (.+)", Path("CHANGELOG.md").read_text(), re.M)[1] == __version__


def test_the_tests_run_on_the_python_that_is_required():
    version = Path(".python-version").read_text().strip()
    assert version == f"{sys.version_info.major}.{sys.version_info.minor}" == PROJECT["tool"]["mypy"]["python_version"]
    assert PROJECT["project"]["requires-python"] == f">={version}"
    assert PROJECT["tool"]["ruff"]["target-version"] == "py" + version.replace(".", "")


@pytest.mark.parametrize(("lock", "extras"), [("quotad", ["aws", "postgres"]), ("dev", ["aws", "postgres", "dev"])])
def test_a_lock_has_every_requirement(lock, extras):
    locked = dict(re.findall(r"^(\S+)==(\S+)", Path(f"locks/{lock}.txt").read_text(), re.M))
    project = PROJECT["project"]
    for wanted in map(
        Requirement, project["dependencies"] + [*project["optional-dependencies"][each] for each in extras]
    ):
        assert locked[canonicalize_name(wanted.name)] in wanted.specifier, "run `make lock`"


def test_locks_have_only_versions_and_hashes():
    for path in Path("locks").glob("*.txt"):
        assert re.fullmatch(r"([\w.-]+==[\w.]+( \\\n +--hash=sha256:\w{64})+\n)+", path.read_text()), path
    for environments in json.loads(Path("locks/conda.json").read_text()).values():
        assert all(
            re.fullmatch(r"[\w.-]+==[\w.]+\[sha256=\w{64}\]", each) for each in [*one for one in environments.values()]
        )
