"""The gateway beside the LiteLLM proxy, on one instant upstream."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import closing

import aiohttp
import psutil
import uvloop

from bench import upstream
from bench.budgets import trip_times
from bench.figures import Figure, medians, p99
from tests.lab.boxes import Box
from tests.lab.daemon import shared_folder
from tests.lab.providers import Caller
from tests.lab.services import fetch
from tests.lab.vm import CHECKOUT
from tests.lab.world import NODE, PUBLIC, eventually

PORT, STREAMS = 8100, 500
UPSTREAM = f"http://{PUBLIC[4]}:{PORT}/v1"
# No two calls are the same, and the prompt is a conversation, as an agent's is.
SCRIPT = """
local turn = ',{"role":"user","content":"' .. string.rep("a few words. ", 70) .. '"}'
local rest, number = string.rep(turn, %d) .. "]}", 0
request = function()
  number = number + 1
  local body = '{"model":"gpt-4o","max_tokens":100,"messages":[{"role":"user","content":"%s ' .. number .. '"}' .. rest
  return wrk.format("POST", nil, {["Content-Type"] = "application/json", Authorization = "Bearer sk-bench"}, body)
end
done = function(summary, latency)
  local failed = summary.errors.status + summary.errors.read + summary.errors.connect
  local rate = summary.requests / summary.duration * 1e6
  io.write(string.format("\\n[%%f, %%f, %%d]", rate, latency:percentile(50) / 1000, failed))
end
"""


class Child:
    def __init__(self, host, command, **options):
        with host.inside():
            self.process = subprocess.Popen(command, **options)

    def close(self):
        self.process.kill()
        self.process.wait()


class Target:
    def __init__(self, box, url, folder):
        self.box, self.url, self.folder = box, f"{url}/chat/completions", folder

    def start_load(self, connections, turns, seconds):
        (script := self.folder / f"{time.time_ns()}.lua").write_text(SCRIPT % (turns, time.time_ns()))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", script]
        return Child(self.box, ["wrk", *options, self.url], stdout=subprocess.PIPE, text=True)

    def load(self, connections, turns=1, seconds=2):
        """Calls a second, and the median milliseconds."""
        printed = self.start_load(connections, turns, seconds).process.communicate()[0]
        rate, latency, failed = json.loads(printed.splitlines()[-1])
        assert not failed, printed
        time.sleep(0.5)
        return rate, latency

    def stream(self):
        """The seconds that many streams at once take, beyond the upstream's own pace."""

        async def one(client, number):
            body = {
                "stream": True,
                "model": "gpt-4o",
                "messages": [{"role": "user", "content": f"{time.time()} {number}"}],
            }
            async with client.post(self.url, json=body, headers={"Authorization": "Bearer sk-bench"}) as reply:
                assert (await reply.read()).count(b'"hel"') == upstream.STREAM_EVENTS

        async def run():
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
                await asyncio.gather(*(one(client, number) for number in range(STREAMS)))

        started = time.perf_counter()
        with self.box.inside():
            uvloop.run(run())
        return time.perf_counter() - started - upstream.STREAM_EVENTS * upstream.STREAM_GAP


def start_litellm(world, folder):
    """With no database, which would only slow it. Its budget is then one total in memory."""
    model = {"model_name": "gpt-4o", "litellm_params": {"model": "openai/gpt-4o", "api_base": UPSTREAM, "api_key": "a"}}
    config = {
        "model_list": [model],
        "litellm_settings": {"max_budget": 1e6},
        "general_settings": {"master_key": "sk-bench"},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = [CHECKOUT / ".cache/litellm/bin/litellm", "--config", folder / "litellm.yaml", "--port", "4000"]
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    child = Child(world.node, command, env=env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    eventually(lambda: time.sleep(0.2) or fetch("http://127.0.0.1:4000/health/liveliness")[0] == 200, 120)
    return child


def megabytes(*processes):
    return sum(each.memory_info().rss for each in processes) / 1e6


def measure(world, daemon, keep):
    folder = shared_folder()
    keep(Child(world.internet, [sys.executable, "-m", "bench.upstream", str(PORT)]))
    litellm = psutil.Process(keep(start_litellm(world, folder)).process.pid)
    daemon.env["QUOTAD_UPSTREAMS"] = json.dumps({"openai": {"kind": "openai", "url": UPSTREAM, "key": "sk-real"}})
    daemon.label_budgets = [{"label": "profile", "per": "month", "api_usd": "$1000000"}]
    held, free = keep(Box(world)), keep(Box(world))
    budgets = {"api_usd": "$1000000", "api_calls": 10**9}
    daemon.start().attach("calls", held, gateway={"upstreams": ["openai"]}, budgets=budgets)
    ours, theirs = (
        Target(held, f"http://{Caller(held).address}/openai", folder),
        Target(free, f"http://{NODE[4]}:4000", folder),
    )
    direct = Target(free, UPSTREAM, folder)
    for target in (ours, theirs):
        target.load(4)

    for size, turns in (("1 KB", 1), ("1 MB", 1100)):
        own, peer = medians(3, *(lambda each=each, turns=turns: each.load(16, turns)[0] for each in (ours, theirs)))
        yield Figure(
            f"calls a second, {size}, over LiteLLM's", own / peer, "x", ">= 25", f"{own:.0f} against {peer:.0f}"
        )
        base, own, peer = medians(
            3, *(lambda each=each, turns=turns: each.load(1, turns)[1] for each in (direct, ours, theirs))
        )
        beside = f"{own - base:.2f} ms against {peer - base:.1f}"
        yield Figure(
            f"added latency, {size}, LiteLLM's over quotad's", (peer - base) / (own - base), "x", ">= 25", beside
        )
    base, own, peer = (each.stream() for each in (direct, ours, theirs))
    yield Figure(f"delay added to {STREAMS} streams of 5 s", own - base, "s", "", f"LiteLLM {peer - base:.1f} s")
    enforcer = psutil.Process(daemon.process.pid)
    own, peer = megabytes(*enforcer.children()), megabytes(litellm, *litellm.children())
    beside = f"{own:.0f} MB against {peer:.0f}; the enforcer has {megabytes(enforcer):.0f}"
    yield Figure("memory after all that, LiteLLM's over the edge's", peer / own, "x", ">= 4", beside)

    yield from flooded_trips(world, daemon, ours, direct)


def freeze_times(box, daemon, session):
    """Until the freeze is set, after which the sandbox runs no instruction."""
    rounds = trip_times(box, daemon, 200, session, lambda box: box.read("cgroup.freeze") == "1")
    next(rounds)
    # The clock must not wait for a core too.
    os.setpriority(os.PRIO_PROCESS, 0, -20)
    times = list(rounds)
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    return times


def flooded_trips(world, daemon, ours, direct):
    """Both floods keep every core busy."""
    times = []
    for number, target in enumerate((ours, direct)):
        with closing(target.start_load(256, 1, 60)) as flood, closing(Box(world)) as box:
            times.append(freeze_times(box, daemon, f"flooded-{number}"))
            assert flood.process.poll() is None
    for name, of in (("median", statistics.median), ("p99", p99)):
        beside = f"{of(times[1]):.1f} ms when the flood goes round the gateway"
        yield Figure(f"kernel trip to freeze set, under a flood of calls, {name}", of(times[0]), "ms", "<= 20", beside)
