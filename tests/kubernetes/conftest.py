import pytest

from tests.lab.cluster import ControlPlane


@pytest.fixture(scope="module")
def plane(world, tmp_path_factory):
    plane = ControlPlane(world, tmp_path_factory.mktemp("plane"))
    plane.add_namespaces("quotad", "agents", "probed", "other")
    yield plane
    plane.close()
