"""Usage: python -m tests.lab.formats FOLDER. Keeps what a real daemon stores, for later releases to open."""

import ctypes
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from quotad.kernel import layout, libbpf, meter
from quotad.kernel.pins import Pins
from quotad.store.tokens import Tokens
from tests.lab.actions import Billing, refund
from tests.lab.boxes import Box
from tests.lab.daemon import Daemon
from tests.lab.providers import Caller, Provider
from tests.lab.receivers import Owner
from tests.lab.traffic import try_connect
from tests.lab.world import PRIVATE, World, eventually

STORED = Path(__file__).parents[1] / "stored"
TOKEN = "a token of the lab's"


def pin_layout(daemon):
    """The maps as the kernel has them, where each field lies in their entries, and what the codes mean."""
    pins, maps = Pins(Path("/sys/fs/bpf"), daemon.instance), {}
    for pin in sorted(path for path in pins.maps.iterdir() if not path.is_dir()):
        facts = libbpf.describe(descriptor := libbpf.open_pin(pin))
        maps[pin.name] = [facts[name] for name in ("map_type", "key_size", "value_size", "max_entries", "map_flags")]
        os.close(descriptor)
    kinds = [each for each in vars(layout).values() if isinstance(each, type) and hasattr(each, "_fields_")]
    structs = {
        kind.__name__: {name: f"{getattr(kind, name).offset}+{ctypes.sizeof(part)}" for name, part in kind._fields_}
        for kind in kinds
    }
    codes = {position.name: code for position, code in meter._CUT_CODES.items()}
    return {"folder": pins.maps.name, "maps": maps, "structs": structs, "cut": codes}


def _live_a_little(daemon, box):
    budgets = {"api_usd": "$5", "cpu_time": "1h", "connections": 50}
    daemon.attach("job", box, budgets=budgets, gateway={"upstreams": ["openai"]}, network={"allow": ["pypi.org"]})
    daemon.client.add_credential("job", "issuer", "a reference")
    daemon.client.override("job", "budgets.cpu_time", "2h", ttl="1h", reason="a large build")
    caller = Caller(box)
    caller.dime()
    caller.call("/v1/proposals", refund())
    try_connect(box, PRIVATE[4], 22)
    eventually(lambda: daemon.events("job", "denied"))
    eventually(lambda: not list((daemon.state_dir / "calls").glob("0")), 10)
    caller.dime()
    daemon.client.command("job", "terminate", "it was mining")
    eventually(lambda: daemon.credential_states("job") == ["unconfirmed"])


def main(folder):
    world = World()
    owner = Owner().settings
    settings = {"receivers": {"owner": owner | {"min_severity": "info"}}, "issuers": {"issuer": owner}}
    daemon = Daemon(upstreams=Provider(world.internet).settings, actions=Billing().settings, **settings)
    daemon.label_budgets = [{"label": "profile", "per": "month", "api_usd": "$100"}]
    with closing(daemon.start()), closing(Box(world)) as box:
        _live_a_little(daemon, box)
        daemon.kill()
        Tokens(daemon.state_dir, None).keep("sample", TOKEN)
        shutil.copytree(daemon.state_dir, folder, ignore=shutil.ignore_patterns("*.db*", "reserve"))
        for path in daemon.state_dir.glob("*.db"):
            with closing(sqlite3.connect(path)) as database:
                version = "PRAGMA user_version = {};".format(*database.execute("PRAGMA user_version").fetchone())
                text = "\n".join([*database.iterdump(), version, ""])
                (folder / f"{path.stem}.sql").write_text(text)
        (folder / "pins.json").write_text(json.dumps(pin_layout(daemon), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
