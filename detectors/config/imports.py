"""Import the user's modules that the config key `imports` lists."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from detectors.errors import ConfigError


def import_user_modules(imports: str | Sequence[str]) -> None:
    """Import each Python file or module name in `imports`, so that its models are registered."""
    for entry in [imports] if isinstance(imports, str) else imports or ():
        if str(entry).endswith(".py"):
            _import_file(Path(entry).expanduser().resolve())
            continue
        try:
            import_module(str(entry))
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"imports={entry}: {error}; expected an installed module or the path of a .py file"
            ) from error


def _import_file(path: Path) -> None:
    """Import `path` under its stem, so that worker processes can unpickle its classes."""
    if not path.is_file():
        raise ConfigError(f"imports: the file {path} does not exist")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that its siblings shadow no installed module
    imported_file = getattr(import_module(path.stem), "__file__", None)
    if not imported_file or Path(imported_file).resolve() != path:
        raise ConfigError(f"imports: {path} has the name of another module; rename the file")
