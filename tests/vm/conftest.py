import pytest

from tests.lab.vm import inside_vm


@pytest.fixture(autouse=True, scope="session")
def only_in_the_vm():
    assert inside_vm(), "these tests run memory hogs and container engines; use `make test-vm`"
