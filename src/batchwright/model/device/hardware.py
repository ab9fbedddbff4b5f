"""What this machine offers: its device, its precision and its memory."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import psutil
import torch

from batchwright.errors import BatchwrightError
from batchwright.model import upstream
from batchwright.model.device.device_memory import held_and_free_on_the_card
from batchwright.options import Precision

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DeviceKind = Literal["cpu", "cuda", "mps"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CUDA_BUILDS = "https://download.pytorch.org/whl/cu130"
OLD_CUDA_BUILDS = "https://download.pytorch.org/whl/cu126"

# Their activations are known to pass fp16's largest number, which no loss scale can mend.
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "gemma", "pegasus")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: DeviceKind
    name: str
    device_memory: int
    """Bytes that one device can give. On CPU and MPS the processes of a machine share them."""
    host_memory: int
    native_bf16: bool = False
    fast_fp16: bool = False
    built_with_flash: bool = False
    has_nccl: bool = True
    notices: tuple[str, ...] = ()


def _cpu_was_asked_for() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


def device_kind(*, distributed: bool) -> DeviceKind:
    if _cpu_was_asked_for():
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and not distributed else "cpu"


def gpu_count() -> int:
    return torch.cuda.device_count() if device_kind(distributed=True) == "cuda" else 0


def detect(*, distributed: bool) -> Hardware:
    device = device_kind(distributed=distributed)
    host = host_memory()
    if device == "cpu":
        bf16 = cpu_has_bf16()
        notices = _unseen_card()
        return Hardware(
            device=device, name="CPU", device_memory=host, host_memory=host, native_bf16=bf16, notices=notices
        )
    if device == "mps":
        memory = min(host, torch.mps.recommended_max_memory())
        return Hardware(device=device, name="Apple GPU", device_memory=memory, host_memory=host)
    cards = [torch.cuda.get_device_properties(i) for i in range(gpu_count() if distributed else 1)]
    for card in cards:
        _refuse_without_kernels(card.name, (card.major, card.minor))
    # Asking for free memory opens a context on the card, which a launcher that trains nothing should not hold.
    memory = min(card.total_memory for card in cards) if distributed else held_and_free_on_the_card()[1]
    generation = min(card.major for card in cards)
    return Hardware(
        device=device,
        name=cards[0].name,
        device_memory=memory,
        host_memory=host,
        native_bf16=generation >= 8,  # torch.cuda.is_bf16_supported() also counts a T4's slow emulation
        fast_fp16=generation >= 7,
        built_with_flash=torch.backends.cuda.is_flash_attention_available(),
        has_nccl=has_nccl(),
    )


def _refuse_without_kernels(name: str, capability: tuple[int, int]) -> None:
    """A build for CUDA 13 sees a P100, a V100 or a GTX 10, and fails at its first kernel."""
    built = [int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"(?:sm|compute)_(\d+)", arch))]
    if built and 10 * capability[0] + capability[1] < min(built):
        raise BatchwrightError(
            f"torch {torch.__version__} has no kernels for a card as old as the {name}.",
            f"Install a build that has: pip install --force-reinstall torch --index-url {OLD_CUDA_BUILDS}\n"
            "To use the CPU, set ACCELERATE_USE_CPU=1.",
        )


def cpu_has_bf16() -> bool:
    """Whether products in bf16 have instructions of their own here. BATCHWRIGHT_CPU_BF16=1 or 0 overrides it."""
    if (setting := os.environ.get("BATCHWRIGHT_CPU_BF16")) is not None:
        return setting == "1"
    return torch.backends.mkldnn.is_available() and upstream.has_avx512_bf16()


def has_nccl() -> bool:
    """torch's builds for Windows lack it."""
    return torch.distributed.is_available() and torch.distributed.is_nccl_available()


def _unseen_card() -> tuple[str, ...]:
    """NVIDIA's driver brings nvidia-smi."""
    if _cpu_was_asked_for() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return ()
    start = "This machine has NVIDIA's driver, but the run is on the CPU"
    if torch.version.cuda is None:
        install = f"pip install --force-reinstall torch --index-url {CUDA_BUILDS}"
        return (f"{start}: torch {torch.__version__} was built without CUDA. To use the card, run: {install}",)
    return (
        f"{start}: torch sees no card. Check that nvidia-smi lists one, and that the CUDA version it shows is at least "
        f"{torch.version.cuda}. If it is older, update the driver.",
    )


def choose_precision(requested: Precision | Literal["auto"], hardware: Hardware, config: PreTrainedConfig) -> Precision:
    if requested == "bf16" and hardware.device == "cuda" and not hardware.native_bf16:
        raise BatchwrightError(f"A {hardware.name} has no native bf16.", "Use --precision fp16 or fp32.")
    if requested != "auto":
        return requested
    if hardware.native_bf16:
        return "bf16"
    return "fp16" if hardware.fast_fp16 and not config.model_type.startswith(_OVERFLOW_IN_FP16) else "fp32"


def host_memory() -> int:
    """Bytes that this process can still take. In a container, psutil sees the whole machine's."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What each memory limit above this process leaves. The page cache counts as free."""
    headroom = []
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / level for level in (group, *group.parents)):
            limit = _read(folder / limit_file).strip()
            if limit.isdigit():
                usage = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                headroom.append(max(0, int(limit) - int(usage.get(used_key, 0))))
    return headroom


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
