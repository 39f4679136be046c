import signal

import pytest
from hypothesis import settings

from tests.lab.world import patient

pytest_plugins = ["tests.lab.fixtures"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A test's timeout only ends a hang, so it grows as its waits do."""
    marker = item.get_closest_marker("timeout")
    seconds = marker.args[0] if marker else item.config.getoption("timeout") or 300
    item.add_marker(pytest.mark.timeout(patient(seconds)), append=False)
    return (yield)
