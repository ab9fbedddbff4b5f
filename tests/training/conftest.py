import functools

import pytest

from support import training
from support.cluster import Cluster


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(kind, lora=False, **config)`: a tiny model's folder. Do not write to it."""
    return functools.cache(lambda kind, **how: training.save_model(tmp_path_factory.mktemp(kind), kind, **how))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """`data(kind, count=12, seed=0)`: a JSONL file of rows for that model."""

    @functools.cache
    def file(kind, count=12, seed=0):
        return training.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", training.rows(kind, count, seed))

    return file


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


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
