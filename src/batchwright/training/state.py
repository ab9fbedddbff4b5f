"""Move an engine's tensors to and from a checkpoint. Only the main rank touches the disk, so ranks need not share one.

A tensor's key is its name in the model, followed for an optimizer's moment by `:exp_avg` or the like.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from batchwright.run_folder import RunRecord
from batchwright.training import checkpoints
from batchwright.training.checkpoints import Checkpoint, Progress
from batchwright.training.engines.base import Engine


def save(engine: Engine, progress: Progress, record: RunRecord) -> None:
    if engine.ranks.is_main:
        checkpoints.write(engine.job.folder, _tensors(engine), progress, record)
        checkpoints.prune(engine.job.folder, engine.settings.keep_checkpoints)
    else:
        deque(_tensors(engine), maxlen=0)  # gathering takes every rank
    engine.ranks.wait()


def restore(engine: Engine, path: Path) -> Progress:
    def read_index() -> tuple[Progress, dict[str, Path]]:
        checkpoint = Checkpoint.open(path)
        assert checkpoint is not None
        return checkpoint.progress, checkpoint.tensor_files()

    progress, files = engine.ranks.from_main(read_index)
    buffers = stored_buffers(engine.module.model)
    for key, file in files.items():
        tensor = engine.ranks.tensor_from_main(partial(checkpoints.read_tensor, file, key))
        name, _, moment = key.partition(":")
        if name in buffers:
            buffers[name].copy_(tensor)
        else:
            engine.scatter(name, moment or None, tensor)
    engine.set_step_count(progress.step)
    return progress


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that belong to the model's state, such as running statistics."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _tensors(engine: Engine) -> Iterator[tuple[str, torch.Tensor]]:
    """Frozen weights are left out: the model that the run began with has them."""
    moments = engine.moments()
    for name in engine.trained:
        for moment in (None, *moments):
            if (tensor := engine.gather(name, moment)) is not None:
                yield f"{name}:{moment}" if moment else name, tensor
    yield from stored_buffers(engine.module.model).items()
