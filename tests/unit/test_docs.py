"""The manual's examples load, its links lead somewhere, and it names every key."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from quotad.daemon.metrics import Metrics
from quotad.daemon.settings import Settings, load_settings
from quotad.policy.loading import parse_policy
from quotad.policy.schema import Breaker, Budgets, Limits
from quotad.policy.signals import Signals

PAGES = [*sorted(Path().glob("*.md")), *sorted(Path("docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_examples_load_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.setenv("QUOTAD_SETTINGS_FILE", str(tmp_path / "settings.yaml"))
    for example in examples(page, "yaml"):
        if example.startswith("version:"):
            assert parse_policy(example.encode(), str(page)).policy.profiles
        else:
            (tmp_path / "settings.yaml").write_text(example)
            assert load_settings().model_fields_set
    assert all(json.loads(example) for example in examples(page, "json"))
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists()
        assert not heading or f"#-{heading}\n" in linked.read_text().lower().replace(" ", "-")


def test_the_policy_reference_is_what_the_schema_gives():
    generated = subprocess.check_output([sys.executable, "scripts/policy-reference"], text=True)
    assert Path("docs/policy-reference.md").read_text() == generated, "run `make docs`"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("policy", [*Limits.model_fields, *Budgets.model_fields, *Breaker.model_fields]),
        ("signals", Signals.model_fields),
        ("settings", Settings.model_fields),
        ("monitoring", [family.name for family in Metrics().registry.collect() if family.name.startswith("quotad")]),
    ],
)
def test_every_name_is_documented(page, names):
    assert [name for name in names if f"`{name}" not in Path(f"docs/{page}.md").read_text()] == []
