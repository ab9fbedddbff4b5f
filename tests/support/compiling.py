"""A back end for torch.compile that is quick, and tells what it was given."""

from contextlib import contextmanager

from torch._dynamo.backends.debugging import aot_eager


@contextmanager
def counting():
    """Gives the back end, and the list of the graphs that it has compiled."""
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return aot_eager(graph, inputs)

    yield backend, compiled
