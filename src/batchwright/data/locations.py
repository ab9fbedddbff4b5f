"""What a DATA string points at: a file, a folder, a glob or a hub data set.

A name goes to the hub only if nothing about it looks like a mistyped path.
"""

import difflib
import glob
import re
from itertools import takewhile
from pathlib import Path

from batchwright.data import folders, objects
from batchwright.data.files import COMPRESSED_SUFFIXES, DataFile, Reading
from batchwright.data.formats import excel
from batchwright.data.formats.registry import read_file
from batchwright.data.rows import Parts
from batchwright.errors import BatchwrightError

_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WILDCARD = re.compile(r"[*?[]")


def read_location(location: str, reading: Reading) -> Parts:
    if location.startswith(_HUB_PREFIX):
        return _read_hub(location.removeprefix(_HUB_PREFIX), reading)
    if re.match(r"\w{2,}://", location):
        raise BatchwrightError(f"{location} is an address, not a file.", "Download it, or give a hub data set's name.")
    if not location.strip():
        raise BatchwrightError("DATA is empty.", "Give a file, a folder, a glob or a hub data set's name.")
    try:
        path = Path(location).expanduser()
        exists = path.exists()
    except (OSError, RuntimeError) as error:
        raise BatchwrightError(f"{location[:200]} cannot be read: {error}"[:500], "Check the path.") from error
    if exists:
        return _read_path(path, reading)
    if _WILDCARD.search(location):
        return _read_glob(path, reading)
    if _could_be_on_the_hub(location, path):
        return _read_hub(location, reading)
    near = _near_names(path, cutoff=0.6)
    cure = f"Did you mean {' or '.join(near)}?" if near else f"Check the path; it is read from {Path.cwd()}."
    if _HUB_NAME.fullmatch(location) and not _has_a_data_suffix(path):
        cure += f" For the hub data set of that name, pass {_HUB_PREFIX}{location}."
    raise BatchwrightError(f"There is no such file or folder: {location}", cure)


def _read_path(path: Path, reading: Reading) -> Parts:
    if path.is_dir():
        return folders.read_folder(path, reading)
    if not path.is_file():
        raise BatchwrightError(f"{path} is a pipe or a device, and data is read more than once.", "Save it to a file.")
    file = DataFile(path, reading)
    if reading.subset is not None and not excel.recognises(file):
        raise BatchwrightError(
            f"{path} has no subsets.", "Drop --subset; it is for hub data sets, folders and workbooks."
        )
    return read_file(file)


def _read_glob(pattern: Path, reading: Reading) -> Parts:
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    files = [path for path in matches if path.is_file()]
    if not files:
        raise BatchwrightError(f"No file matches {pattern}.", f"Check the pattern; it is read from {Path.cwd()}.")
    root = Path(*takewhile(lambda part: not _WILDCARD.search(part), pattern.parts))
    return folders.read_matches(root, files, reading)


def _has_a_data_suffix(path: Path) -> bool:
    """Or a slip of one, such as .jsnol."""
    known = (*folders.DATA_SUFFIXES, *COMPRESSED_SUFFIXES, ".xls", ".zip")
    return bool(difflib.get_close_matches(path.suffix.lower(), known, n=1, cutoff=0.7))


def _could_be_on_the_hub(location: str, path: Path) -> bool:
    if not _HUB_NAME.fullmatch(location) or _has_a_data_suffix(path):
        return False
    in_a_local_folder = "/" in location and path.parent.is_dir()
    return not in_a_local_folder and not _near_names(path, cutoff=0.8)


def _near_names(path: Path, cutoff: float) -> list[str]:
    """Paths that exist and differ from this one in the first part that does not."""
    missing = next(part for part in (*reversed(path.parents), path) if not part.exists())
    try:
        entries = {entry.name.casefold(): entry for entry in missing.parent.iterdir()}
    except OSError:
        return []
    wanted = missing.name.casefold()
    near = [name for name, entry in entries.items() if name.partition(".")[0] == wanted and _has_a_data_suffix(entry)]
    near += difflib.get_close_matches(wanted, entries, n=3, cutoff=cutoff)
    found = [entries[name] / path.relative_to(missing) for name in dict.fromkeys(near)]
    return [str(candidate) for candidate in found if candidate.exists()][:3]


def _read_hub(name: str, reading: Reading) -> Parts:
    import datasets

    try:
        loaded = datasets.load_dataset(name, reading.subset)
    except Exception as error:  # the hub, the network and each builder raise their own kinds
        cause = f"There is no such file or folder as {name}, and it could not be loaded from the hub: {error}"
        cure = "Check the name and the connection. Choose a subset with --subset; for private data, run: hf auth login"
        raise BatchwrightError(cause, cure) from error
    return objects.read_object(loaded, name, reading)
