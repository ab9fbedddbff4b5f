import gc

import pytest


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it takes longer than a tiny model's steps
