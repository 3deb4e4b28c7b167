"""`--import`: running a user's file of section types, and reporting errors that arise in it."""

import importlib.util
import logging
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.model.layers import SECTIONS
from pydarknet.util import files

log = logging.getLogger(__name__)


def import_sections(path: files.PathLike) -> None:
    """Import a Python file for its section types. It may import the modules beside it."""
    file = Path(path).resolve()
    with files.reporting(path):
        file.read_bytes()
    if file.suffix.lower() != ".py":
        raise DarknetError(f"--import takes a .py file that defines section types, not {path}.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # Last, so that it hides no installed module.
    name = _module_name(file)
    if name in sys.modules:
        return
    before = dict(SECTIONS)
    _run(file, name)
    for section, kind in before.items():
        if SECTIONS[section] is not kind:
            raise DarknetError(
                f"{path} defines [{section}], which {kind.__module__} has defined already. "
                "Give it another name."
            )
    if before == SECTIONS:
        log.warning(f'{path} defines no section type, as `class Mine(Layer, names="mine")` would.')


def _module_name(file: Path) -> str:
    """The name that `import` knows a file by or, if that means another module, its whole path."""
    found = file.stem.isidentifier() and file.stem != "__main__"
    spec = importlib.util.find_spec(file.stem) if found else None
    if spec and spec.origin and Path(spec.origin).resolve() == file:
        return file.stem
    return str(file.with_suffix("")).replace(".", "_")


def _run(file: Path, name: str) -> None:
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(sys.modules[name])
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, SyntaxError):  # Its place is in no traceback.
            where = f"{error.filename or file}:{error.lineno or 1}"
            raise DarknetError(f"{where}: {type(error).__name__}: {error.msg}") from error
        if isinstance(error, SystemExit):  # The command would end, perhaps as a success.
            advice = 'Put its script under `if __name__ == "__main__":`.'
            raise DarknetError(f"{file} exits when it is imported. {advice}") from error
        raise


def explain(error: BaseException, imported: Sequence[files.PathLike]) -> str | None:
    """A message with the line of the user's code at which an error arose, if it arose there."""
    own = {Path(path).resolve() for path in imported}
    for kind in SECTIONS.values():
        if kind.is_custom and (file := getattr(sys.modules.get(kind.__module__), "__file__", None)):
            own.add(Path(file).resolve())
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).resolve() in own:
            where = f"{frame.filename}:{frame.lineno}"
            return f"{where}: {type(error).__name__}: {error}\n  {frame.line}"
    return None
