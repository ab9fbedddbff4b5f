import pytest

from support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """`cluster(count)`: that many ranks, kept from test to test."""
    running = {}

    def of(count):
        if count not in running or not running[count].is_up:
            running[count] = Cluster(count, tmp_path_factory.mktemp("cluster"))
        return running[count]

    yield of
    for each in running.values():
        each.close()
