"""Parsing annotation files in JSON, XML and CSV, with errors that name the file and the line."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pydarknet.errors import DarknetError
from pydarknet.model.class_matching import composed
from pydarknet.model.layers import Size
from pydarknet.util import files, limits


def read_json(path: Path) -> Any:
    """Parse a JSON file."""
    try:
        return json.loads(files.read_text(path, limits.JSON_BYTES))
    except json.JSONDecodeError as error:
        raise DarknetError(f"{path}:{error.lineno}: this is not JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise DarknetError(f"{path} is nested too deeply, or has too long a number.") from None


def read_xml(path: Path, limit: int) -> Element:
    """Parse an XML file of at most `limit` bytes, and return its root. Entities are refused."""

    def refuse_entity(*_: object) -> NoReturn:
        raise DarknetError(f"{path} declares an entity, which could expand without limit.")

    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(files.read_bytes(path, limit).lstrip(), True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        raise DarknetError(f"{path}:{error.lineno}: this is not UTF-8 XML: {reason}.") from None
    except (ValueError, LookupError):
        raise DarknetError(f"{path} is in an encoding that we lack; save it as UTF-8.") from None
    return builder.close()


def read_csv(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the trimmed cells of each row that is not blank.

    The first is the header, and every row has as many cells. Spreadsheets may separate them by
    semicolons or tabs, name the separator in a line of its own, and add empty columns.
    """
    text = files.read_text(path)
    if "\0" in text:
        raise DarknetError(f"{path} is not CSV: it holds NUL characters.")
    text = re.sub(r'(?i)\A"?sep=[,;\t]"?(?=[\r\n])', "", text)
    first_line = next(iter(text.lstrip()[:1000].splitlines()), "")
    delimiter = max(",;\t", key=first_line.strip().count)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    width = 0
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            while len(cells) > width and not cells[-1]:
                cells.pop()
            width = width or len(cells)
            if len(cells) != width:
                raise DarknetError(
                    f"{path}:{rows.line_num}: this row has {len(cells)} cells, and the first row, "
                    f"which must name the columns, has {width}."
                )
            yield rows.line_num, cells
    except csv.Error as error:
        raise DarknetError(f"{path}:{rows.line_num}: this is not CSV: {error}.") from None


def number(value: Any) -> float:
    """A number, which may be written as text. Anything else gives NaN."""
    try:
        return float(value) if type(value) in (int, float, str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def stated_size(width: object, height: object) -> Size:
    """An image's size as an annotation states it, with 0 for a side that no image could have."""

    def side(value: float) -> int:
        return int(value) if 0 < value < limits.IMAGE_PIXELS else 0

    return side(number(width)), side(number(height))


def is_text(value: object) -> bool:
    """Whether a value is a string without NUL or a lone surrogate, which JSON can escape."""
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def class_name(text: str) -> str:
    """A class name on one line, with single spaces between its words. Equal names share memory."""
    return sys.intern(" ".join(text.split()))


def composed_class_name(text: str) -> str:
    """A `class_name` whose accents are joined to their letters, so that `é` has one spelling."""
    return class_name(composed(text))
