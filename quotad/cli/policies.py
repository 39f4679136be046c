"""`quotad policy ...`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from quotad.cli.output import AsJson, LabelOptions, ProfileOption, parse_labels, show, table
from quotad.client import Client
lazy from quotad.policy import suggesting
lazy from quotad.policy.explaining import explain_destination
lazy from quotad.policy.loading import load_policy, to_yaml
lazy from quotad.policy.schema import Policy

app = typer.Typer(help="Check, read and try out policies.", no_args_is_help=True)

PolicyPath = Annotated[Path, typer.Argument(metavar="FILE")]


@app.command()
def check(file: PolicyPath, as_json: AsJson = False) -> None:
    """Check a policy. Each fault is given with its line and its fix."""
    loaded = load_policy(file)
    names = [profile.name for profile in loaded.policy.profiles]
    result = {"valid": True, "policy_sha256": loaded.sha256, "profiles": names}
    show(result, as_json, lambda _: [f"{file}: valid; profiles: {', '.join(names)}"])


@app.command("show")
def show_policy(file: PolicyPath, as_json: AsJson = False) -> None:
    """Print a policy as quotad reads it, with defaults filled in."""
    policy = load_policy(file).policy
    show(policy.as_numbers(), as_json, lambda _: to_yaml(policy.as_written()).splitlines())


@app.command()
def explain(
    file: PolicyPath,
    destination: Annotated[str, typer.Argument(metavar="HOST:PORT", help="IPv6 goes in brackets.")],
    protocol: Annotated[str, typer.Option(help="tcp, udp or icmp.")] = "tcp",
    label: LabelOptions = None,
    profile: ProfileOption = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a destination is allowed, and by which line. Nothing is sent. Exits 1 if it is denied."""

    def render(found: dict[str, Any]) -> Iterator[str]:
        yield f"{'allowed' if found['allowed'] else 'denied'} (profile {found['profile']}): {found['reason']}"

    found = explain_destination(load_policy(file), parse_labels(label), profile, destination, protocol)
    show(found, as_json, render)
    raise typer.Exit(0 if found["allowed"] else 1)


@app.command()
def plan(file: PolicyPath, as_json: AsJson = False) -> None:
    """Show what a policy would do to the sessions that are running now. Exits 1 if it would pause one."""

    def render(plans: list[dict[str, Any]]) -> Iterator[str]:
        rows = [
            (each["session"], each["outcome"], each["profile"], each["new_profile"] or "-", each["cause"] or "")
            for each in plans
            if each["outcome"] != "unchanged"
        ]
        yield from table([("SESSION", "OUTCOME", "PROFILE", "NEW PROFILE", ""), *rows]) if rows else ()
        yield f"Sessions: {len(plans)}. Would be paused: {len(tripping)}. Unchanged: {len(plans) - len(rows)}."

    plans = Client().call("POST", "/v1/plans", load_policy(file).policy.as_written())["sessions"]
    tripping = [each for each in plans if each["outcome"] == "trips"]
    show(plans, as_json, render)
    raise typer.Exit(bool(tripping))


@app.command()
def suggest(session: Annotated[str, typer.Argument(metavar="ID")], as_json: AsJson = False) -> None:
    """Turn what a session was refused, or would have been, into an allowlist to review."""
    show(suggesting.suggest(Client().events(session, limit=10_000)), as_json, suggesting.as_yaml)


@app.command()
def schema(as_json: AsJson = False) -> None:
    """Print the policy's JSON Schema, for editors."""
    print(json.dumps(Policy.model_json_schema(), indent=2))
