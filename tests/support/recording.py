"""CUDA graphs without a card.

A recording is a tape of operators over fixed addresses, and no Python runs in a replay. As on a card, recording changes
nothing, a tape keeps no outside tensor alive, and tapes of one pool overwrite each other's memory. What a card would do
in silence, reading freed memory, raises an error here. So does any read by the host, and any upload.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class StaleBufferError(RuntimeError):
    pass


class HostReadError(RuntimeError):
    pass


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NoHostReads(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        """So that a compiled block runs as compiled, and its operators are seen."""
        return True

    def __enter__(self):
        self._patches = ExitStack()
        for name in ("tolist", "numpy"):  # on a CPU these go through no operator
            self._patches.enter_context(mock.patch.object(torch.Tensor, name, self._refusing(name)))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _refusing(self, name):
        plain = getattr(torch.Tensor, name)

        def method(tensor, *args, **kwargs):
            if self in _get_current_dispatch_mode_stack():  # not inside the stand-in for a kernel
                raise HostReadError(name)
            return plain(tensor, *args, **kwargs)

        return method

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # It wraps an operator that writes, where no real compiler has taken it off.
        if operator is auto_functionalized_v2:
            TorchDispatchMode.__enter__(self)
            try:
                return auto_functionalized_v2_dense(*args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is aten.index.Tensor:
            reads = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if reads or (operator is aten.lift_fresh.default and args[0].ndim):
            raise HostReadError(str(operator))
        return self.run(operator, args, kwargs or {})

    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class _Address:
    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype = tensor.dtype

    def tensor(self):
        if self.storage() is None:
            raise StaleBufferError("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.view)


class _Tape(NoHostReads):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.own = {}
        self.constants = []
        self.used = set()
        self.overwritten = {}

    def run(self, operator, args, kwargs):
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        writes = [named.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
        for storage in (tensor.untyped_storage() for tensor in tensors_in(writes)):
            if id(storage) not in self.own and id(storage) not in self.overwritten:
                self.overwritten[id(storage)] = storage, storage.clone()
        addresses = tree_map_only(torch.Tensor, _Address, (args, kwargs))
        result = operator(*args, **kwargs)
        if operator is aten.lift_fresh.default:  # a number, which a kernel takes by value
            self.constants.append(result.untyped_storage())
        made = {n: t for n, t in enumerate(tensors_in(result)) if id(t.untyped_storage()) not in given}
        self.own |= {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in made.values()}
        self.used |= given
        if made or (writes and torch.Tag.inplace_view not in operator.tags):
            self.calls.append((operator, addresses, {number: _Address(tensor) for number, tensor in made.items()}))
        return result

    def undo(self):
        for storage, before in self.overwritten.values():
            storage.copy_(before)
        self.overwritten.clear()

    def play(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, addresses, made in self.calls:
                args, kwargs = tree_map_only(_Address, _Address.tensor, addresses)
                results = tensors_in(operator(*args, **kwargs))
                for number, address in made.items():
                    address.tensor().copy_(results[number])


@dataclass
class TapeRecorder:
    recorded: int = 0
    replayed: int = 0

    def queue(self):
        return nullcontext()

    @contextmanager
    def refusing_host_reads(self):
        with NoHostReads():
            yield

    def new_pool(self):
        return weakref.WeakSet()

    def record(self, work, pool):
        tape = _Tape()
        try:
            with torch.random.fork_rng([]), tape:
                work()
        finally:
            tape.undo()
        pool.add(tape)
        self.recorded += 1

        def replay():
            self.replayed += 1
            _scribble(pool, spared=tape.used - tape.own.keys())
            tape.play()

        return replay


def _scribble(pool, spared):
    for tape in pool:
        for key, storage in tape.own.items():
            if key not in spared:
                storage.fill_(255)  # NaN in every floating type
