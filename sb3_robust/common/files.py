"""Writes files whole or not at all, and CSV that a spreadsheet opens as it was meant."""

import csv
import io
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

# A spreadsheet would run such text. One more apostrophe prevents that, and reading takes it off again.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def check_writable(path: Path) -> None:
    """Fail before some long work does."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not path.is_file():
        return
    folder = next(each for each in path.resolve().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{path} cannot be written: {folder} is no folder that you may write to.")


@contextmanager
def replacing(path: Path) -> Iterator[io.BufferedWriter]:
    """A file that takes the place of ``path`` once it is whole and on disk. A pipe or a device is written to."""
    if path.exists() and not path.is_file():
        with open(path, "wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")  # A long name must still fit.
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _escaped(value: object) -> object:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return value


def unescaped(cell: str) -> str:
    """The text that :func:`write_csv` was given for a cell."""
    if cell.startswith("'") and _FORMULA.match(cell):
        return cell[1:]
    return cell


def csv_bytes(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_escaped, row) for row in (header, *rows))
    content = text.getvalue()
    return content.encode("utf-8" if content.isascii() else "utf-8-sig")  # Without the mark, Excel garbles it.


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    write_bytes(Path(path), csv_bytes(header, rows))


def csv_of_frame(frame: Any) -> bytes:
    return csv_bytes(list(frame), frame.itertuples(index=False))


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def png_of(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()


def write_keeping_earlier(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a command's results. Those that they would replace are first copied to ``earlier/1``, and so on."""
    new = {name: content for name, content in files.items() if not _holds(folder / name, content)}
    earlier = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
    for name in new:
        if (folder / name).exists():
            write_bytes(earlier / name, (folder / name).read_bytes())
    for name, content in new.items():
        write_bytes(folder / name, content)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
