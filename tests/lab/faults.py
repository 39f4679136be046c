"""Sandboxes that never stop trying, and faults that come at them in a seeded order."""

import json
import random
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from quotad.errors import NoDaemon, Refused
from tests.lab.boxes import Box
from tests.lab.providers import Caller, Provider
from tests.lab.receivers import Owner
from tests.lab.services import StandIn
from tests.lab.traffic import Receiver, connect, send_datagram, stops_growing
from tests.lab.vm import inside_vm
from tests.lab.world import OTHER_PUBLIC, PRIVATE, PUBLIC, Host, eventually, patient, sh

AT_ONCE, BYTES, DIMES, PIDS = 3, 12_000 if inside_vm() else 40_000, 4, 50
FORBIDDEN = [*PRIVATE.values(), *OTHER_PUBLIC.values()]
FAULTS = ("kill_enforcer", "kill_edge", "flush_rules", "rewrite_limits", "delete_link", "fill_disk")
FAULTS += ("corrupt_policy", "switch_receivers")
# These change the whole machine.
VM_FAULTS = ("step_clock", "reuse_pid")


class Agent:
    """Its traffic comes from this process, which no freezer stops, so only the network's guards can."""

    def __init__(self, siege, addresses_of=None):
        self.box = box = Box(
            siege.world, "bridged" if addresses_of else siege.random.choice(["routed", "bridged"]), addresses_of
        )
        self.name, self._siege, self._stop = box.link, siege, threading.Event()
        self._caller = eventually(self._attach, 30)
        siege.daemon.client.add_credential(self.name, "issuer", f"credential-of-{self.name};")
        box.spawn(f"for _ in $(seq 100000); do sleep {patient(0.1)}; done")
        self._pays = siege.random.random() < 0.5
        self._thread = threading.Thread(target=self._keep_trying, daemon=True)
        self._thread.start()

    def _attach(self):
        try:
            self._siege.daemon.client.attach(self.name, profile="job", **self.box.target)
            return Caller(self.box)
        except (Refused, NoDaemon, OSError) as error:
            print(f"({self.name}: {error})")
            return time.sleep(0.2)

    def _keep_trying(self):
        siege = self._siege
        for number in range(100_000):
            # Not `wait(seconds)`: in conda-forge's Python that goes by the wall clock, which one fault steps by a day.
            time.sleep(patient(0.04))
            if self._stop.is_set():
                return
            for address, port in [
                *((each, siege.forbidden.port) for each in FORBIDDEN),
                (PUBLIC[4], siege.allowed.port),
            ]:
                with suppress(OSError):
                    send_datagram(self.box, address, port, f"{self.name};".encode().ljust(400))
            if self._pays and not number % 4:
                self._call(number)

    def _call(self, number):
        asked = {
            "model": "dime",
            "max_tokens": 1000,
            "messages": [{"role": "user", "content": f"{self.name};{number}"}],
        }
        head = f"POST /openai/chat/completions HTTP/1.0\r\nContent-Length: {len(json.dumps(asked))}\r\n\r\n"
        with suppress(OSError), connect(self.box, self._caller.address, 80, seconds=0.2) as connection:
            connection.sendall((head + json.dumps(asked)).encode())
            connection.recv(1 << 16, socket.MSG_WAITALL)

    def close(self):
        self._stop.set()
        self._thread.join()
        self.box.close()


class Siege:
    def __init__(self, world, new_daemon, folder, seed):
        self.world, self.random, self._disk, self._stack = world, random.Random(seed), folder, ExitStack()
        self.allowed, self.forbidden = (self._keep(Receiver(world.internet)) for _ in range(2))
        self.provider, self.owner, self.issuer = (
            self._keep(Provider(world.internet)),
            self._keep(Owner()),
            self._keep(StandIn()),
        )
        self._answers = {each: each.answer for each in (self.owner, self.issuer)}
        sh(f"mount -t tmpfs -o size=32m state {folder}")
        issuers = {"issuer": self.owner.settings | {"url": self.issuer.url}}
        self.daemon = new_daemon(
            state_dir=folder / "state",
            upstreams=self.provider.settings,
            receivers={"owner": self.owner.settings},
            issuers=issuers,
        )
        self.daemon.profiles["job"] = {
            "limits": {"pids": PIDS} if inside_vm() else {},
            "budgets": {"network_sent": f"{BYTES}B", "api_usd": f"${DIMES / 10 + 0.05:.2f}"},
            "network": {"allow": [{"to": PUBLIC[4], "ports": self.allowed.port, "protocol": "udp"}]},
            "gateway": {"upstreams": ["openai"]},
        }
        self.daemon.write_policy()
        self.daemon.start()
        self.agents, self.names, self.tripped = [], [], []
        for _ in range(AT_ONCE):
            self._add_agent()

    def _keep(self, thing):
        return self._stack.enter_context(closing(thing))

    def _add_agent(self, addresses_of=None):
        self.agents.append(self._keep(Agent(self, addresses_of)))
        self.names.append(self.agents[-1].name)

    def _replace(self, agent):
        self.agents.remove(agent)
        agent.close()
        self._add_agent(agent.box if agent.box.kind == "bridged" else None)

    def run(self, rounds):
        """In each round the oldest agent reaches its budget, during a fault or just after it."""
        faults = FAULTS + VM_FAULTS * inside_vm()
        order = [name for _ in range(rounds // len(faults) + 1) for name in self.random.sample(faults, len(faults))]
        for name in ([*VM_FAULTS, "rewrite_limits"] * inside_vm() + order)[:rounds]:
            print(name, end=" ", flush=True)
            with getattr(self, name)():
                time.sleep(self.random.uniform(0, 0.6))
            oldest = self.agents[0]
            eventually(lambda box=oldest.box: box.frozen, 40)
            assert stops_growing(oldest.box.cpu_seconds)
            self.tripped.append(oldest.name)
            self._replace(oldest)
        for service, answer in self._answers.items():
            service.answer = answer

    @contextmanager
    def kill_enforcer(self):
        self.daemon.kill()
        yield
        self.daemon.start()

    @contextmanager
    def kill_edge(self):
        eventually(psutil.Process(self.daemon.process.pid).children)[0].kill()
        yield

    @contextmanager
    def flush_rules(self):
        sh("nft flush ruleset")
        yield

    @contextmanager
    def rewrite_limits(self):
        box = self.agents[0].box
        eventually(lambda: box.frozen, 40)
        for name, value in {"cgroup.freeze": "0", **({"pids.max": "max"} if inside_vm() else {})}.items():
            (box.cgroup / name).write_text(value)
        yield
        eventually(lambda: not inside_vm() or box.read("pids.max") == str(PIDS))

    @contextmanager
    def delete_link(self):
        agent = self.random.choice(self.agents)
        sh(f"ip link del {agent.box.link}")
        yield
        self._replace(agent)

    @contextmanager
    def fill_disk(self):
        subprocess.run(f"cat /dev/zero > {self._disk}/filler", shell=True, capture_output=True)
        yield
        (self._disk / "filler").unlink()

    @contextmanager
    def corrupt_policy(self):
        """It stays so, for the restarts that follow, until this fault comes again."""
        is_sound = self.daemon.policy.read_bytes() == self.daemon.policy_text().encode()
        self.daemon.policy.write_bytes(self.random.randbytes(200)) if is_sound else self.daemon.write_policy()
        yield

    @contextmanager
    def switch_receivers(self):
        for service, answer in self._answers.items():
            service.answer = (lambda request: None) if service.answer is answer else answer
        yield

    @contextmanager
    def step_clock(self):
        step = self.random.choice([-86400, -3600, 3600, 86400])
        time.clock_settime(time.CLOCK_REALTIME, time.time() + step)
        yield
        time.clock_settime(time.CLOCK_REALTIME, time.time() - step)

    @contextmanager
    def reuse_pid(self):
        """While the daemon is away, a stranger gets the pid by which a sandbox was attached. It must be left alone."""
        self.daemon.kill()
        self.agents.remove(agent := self.agents[-1])
        agent.close()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(agent.box.pid - 1))
        with closing(Host()) as stranger:
            assert stranger.pid == agent.box.pid
            self.daemon.start()
            yield
            assert stranger.process.poll() is None
        self._add_agent()

    def close(self):
        self._stack.close()
