"""Replace attributes for a while, also in modules that the script has yet to import."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_ABSENT = object()


class Hooks(ExitStack):
    """Every change is undone when the `with` block ends."""

    def __init__(self, on_missing: Callable[[str], None] | None = None) -> None:
        """`on_missing` is told of each name that cannot be wrapped because it is gone. Without it, that raises."""
        super().__init__()
        self._on_missing = on_missing

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.callback(_restore, owner, name, before)

    def wrap(self, owner: object, name: str, around: Callable[..., object], *, optional: bool = False) -> None:
        """Send calls to `around(original, *args, **kwargs)`. `optional`: some versions are known to lack the name."""
        if not hasattr(owner, name) and (optional or self._on_missing):
            if self._on_missing and not optional:
                self._on_missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
            return
        found = inspect.getattr_static(owner, name, None)
        of_class = isinstance(found, classmethod)
        original = found.__func__ if isinstance(found, classmethod) else getattr(owner, name)

        @wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            return around(original, *args, **kwargs)

        self.set(owner, name, classmethod(wrapper) if of_class else wrapper)

    def when_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` on the module, now or as soon as it has been imported. A name may end in `.*`."""
        finder = _AfterImport(name, patch)
        for loaded in [module for key, module in sys.modules.items() if finder.wants(key) and module]:
            patch(loaded)
        sys.meta_path.insert(0, finder)
        self.callback(sys.meta_path.remove, finder)


@contextmanager
def changed(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute that exists, which may be a property."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _restore(owner: object, name: str, before: object) -> None:
    if before is not _ABSENT:
        setattr(owner, name, before)
    elif name in vars(owner):
        delattr(owner, name)


class _AfterImport:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch

    def wants(self, name: str) -> bool:
        return name.startswith(self._name[:-1]) if self._name.endswith("*") else name == self._name

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self.wants(name) else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self._patch(module)

        vars(spec.loader)["exec_module"] = execute_and_patch
        return spec
