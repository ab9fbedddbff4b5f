"""Attention kernels that are wrong, each in a way of its own."""

from dataclasses import replace

from batchwright.model.fast.backend import Backend
from batchwright.model.kernels.tiles import Tiles
from batchwright.training import preparing


class WrongScale(Tiles):
    def attend(self, call, query, key, value):
        return super().attend(call, query * 1.2, key, value)


class WrongOnLongRows(Tiles):
    """The probe's rows are too short to show it."""

    def attend(self, call, query, key, value):
        return super().attend(call, query * (1.2 if call.mask.longest > 50 else 1), key, value)


class WrongBackwardOnLongRows(Tiles):
    def attend(self, call, query, key, value):
        halved = (key + key.detach()) / 2 if call.mask.longest > 50 else key
        return super().attend(call, query, halved, value)


class Crashing(Tiles):
    name = "crashing"

    def attend(self, call, query, key, value):
        if call.mask.longest > 50:
            raise RuntimeError("no kernel image")
        return super().attend(call, query, key, value)


def put_in(monkeypatch, *kernels):
    monkeypatch.setattr(preparing, "choose_backend", lambda _: replace(Backend(), kernels=kernels))
