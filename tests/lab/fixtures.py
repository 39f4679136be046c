import re

import pytest

from tests.lab.boxes import Box
from tests.lab.daemon import Daemon
from tests.lab.receivers import Owner, PagerDuty
from tests.lab.services import Alertmanager, Vault
from tests.lab.sites import Resolver, Site
from tests.lab.traffic import Receiver, Sniffer
from tests.lab.vm import unpacked_kernel
from tests.lab.world import World


@pytest.fixture(scope="session")
def world():
    # Real guests boot it, and it cannot be fetched once the network is sealed.
    unpacked_kernel()
    return World()


@pytest.fixture(scope="session")
def shared_daemon(world):
    daemon = Daemon().start()
    yield daemon
    daemon.close()


@pytest.fixture
def daemon(shared_daemon):
    known = len(shared_daemon.failures())
    yield shared_daemon
    shared_daemon.profiles.clear()
    assert not shared_daemon.failures()[known:], "\n".join(shared_daemon.failures()[known:])


@pytest.fixture
def closing():
    """Closes what it is given when the test ends, last first."""
    opened = []

    def close_later(thing):
        opened.append(thing)
        return thing

    yield close_later
    for thing in reversed(opened):
        thing.close()


@pytest.fixture
def own_daemon(world, closing):
    """For tests that kill, starve or reconfigure their daemon."""
    made = []

    def make(**settings):
        made.append(closing(Daemon(**settings)))
        return made[-1]

    yield make
    assert not [line for daemon in made if daemon.log.exists() for line in daemon.failures()]


@pytest.fixture
def session(request):
    return re.sub(r"\W+", "-", request.node.name.removeprefix("test_")).strip("-")


@pytest.fixture
def new_box(world, closing):
    return lambda *arguments, **options: closing(Box(world, *arguments, **options))


@pytest.fixture
def box(new_box):
    return new_box()


@pytest.fixture
def receiver(world, closing):
    """A port on every host but the node."""
    return closing(Receiver(world.internet))


@pytest.fixture
def wire(world, closing):
    """Everything that leaves the node."""
    return closing(Sniffer(world.internet))


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def v(request):
    return request.param


@pytest.fixture
def resolver(world, closing):
    resolver = closing(Resolver(world.internet))
    resolver.add("allowed.test", "other.test")
    return resolver


@pytest.fixture
def site(world, resolver, closing, tmp_path_factory):
    return closing(Site(world.internet, tmp_path_factory.mktemp("site")))


@pytest.fixture(scope="session")
def vault(world):
    service = Vault()
    yield service
    service.close()


@pytest.fixture
def alertmanager(world, closing, tmp_path):
    return closing(Alertmanager(tmp_path))


@pytest.fixture
def pagerduty(world, closing):
    return closing(PagerDuty())


@pytest.fixture
def owner(world, closing):
    return closing(Owner())
