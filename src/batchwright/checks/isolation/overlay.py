"""Give this process a copy-on-write view of the disk, whatever code does the writing.

Linux lets any user make a mount namespace, unless a container or the distribution forbids it. In there, each folder is
covered by an overlay whose changes land in a scratch folder. Nothing is copied until it is written, and no other
program sees the mounts.
"""

import ctypes
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_NEW_MOUNTS = 0x20000
_NEW_USER = 0x10000000
_BIND = 0x1000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_SYSTEM = ("proc", "sys", "dev", "run", "boot", "etc", "usr", "snap", "nix")


def cover_disk(scratch: Path, wanted: Sequence[Path], caches: Sequence[Path]) -> list[Path]:
    """Gives the folders that are covered; none where the system refuses. `caches` stay as they are, and writable.

    `wanted` are the folders that matter most. The process must have one thread.
    """
    if sys.platform != "linux":
        return []
    try:
        _enter_namespace()
    except OSError:
        return []
    here = Path.cwd()
    mounts = _mount_points()
    # A descriptor goes on showing the real folder after that has been covered.
    handles = {path: os.open(path, os.O_PATH) for path in (scratch, *caches) if path.is_dir()}
    real = {path: Path(f"/proc/self/fd/{handle}") for path, handle in handles.items()}
    tops = [top for top in _folders_in(Path("/")) if top.name not in _SYSTEM or _holds(top, wanted)]
    covered = []
    for number, folder in enumerate([one for top in tops for one in _coverable(top, mounts, wanted)]):
        with suppress(OSError):
            _cover(folder, real[scratch] / str(number))
            covered.append(folder)
    for cache in caches:
        if cache in real and not _holds(cache, wanted):
            _mount(real[cache], cache, flags=_BIND | _RECURSIVE)
    for handle in handles.values():
        os.close(handle)
    os.chdir(here)
    return covered


def caught_writes(scratch: Path) -> Iterator[tuple[str, Path]]:
    """What was done to files that exist on the real disk. To be called from outside the namespace."""
    for record in scratch.glob("*/covers"):
        upper = record.with_name("upper")
        folder = record.readlink()
        for parent, folders, files in os.walk(upper):
            real = folder / Path(parent).relative_to(upper)
            folders[:] = sorted(name for name in folders if (real / name).is_dir())
            for name in sorted(name for name in files if os.path.lexists(real / name) and not name.endswith(".pyc")):
                yield "Deleting" if stat.S_ISCHR(Path(parent, name).lstat().st_mode) else "Changing", real / name


def unlock(scratch: Path) -> None:
    """The kernel leaves work folders that not even their owner may enter."""
    for work in scratch.glob("*/work/*"):
        work.chmod(0o700)


def _enter_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    _call("unshare", _NEW_MOUNTS | (_NEW_USER if user else 0))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)


def _mount_points() -> list[Path]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), one))) for one in fields]


def _coverable(folder: Path, mounts: Sequence[Path], wanted: Sequence[Path]) -> Iterator[Path]:
    """An overlay would hide a mount beneath it, and cannot write beneath a folder of another user or group."""
    on_the_way = {one for path in wanted for one in (path, *path.parents) if folder in one.parents}
    if any(folder in mount.parents for mount in mounts):
        inner = _folders_in(folder) if _holds(folder, wanted) else []  # another disk may be slow, or gone
    elif any(map(_is_foreign, on_the_way)):
        inner = [one for one in on_the_way if one.parent == folder]
    else:
        yield folder
        return
    for one in inner:
        yield from _coverable(one, mounts, wanted)


def _is_foreign(folder: Path) -> bool:
    status = folder.stat()
    return os.geteuid() != 0 and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def _folders_in(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _holds(folder: Path, paths: Sequence[Path]) -> bool:
    return any(path.is_relative_to(folder) for path in paths)


def _cover(folder: Path, layer: Path) -> None:
    for name in ("upper", "work"):
        (layer / name).mkdir(parents=True)
    (layer / "covers").symlink_to(folder)
    (layer / "upper").chmod(stat.S_IMODE(folder.stat().st_mode) | 0o700)
    lower = os.open(folder, os.O_PATH)  # a name could hold a comma or a colon
    try:
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work"
        _mount("overlay", folder, kind="overlay", options=options + (",userxattr" if os.geteuid() else ""))
    finally:
        os.close(lower)


def _mount(source: str | Path, target: Path, *, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
