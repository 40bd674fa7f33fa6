"""Load a YAML file with every scalar as a string, and record the line of each key.

The schema assigns the types, because YAML 1.1 resolves ``1e-3`` to a string and ``010`` to 8.
"""

import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from hepunfold.errors import InputError

MAX_FILE_BYTES = 2_000_000  # bounds the parsing time
MAX_VALUE_COUNT = 200_000  # after the expansion of aliases, which can grow exponentially
MERGE_KEY = "<<"
TEXT_KEYS = "title", "label", "quantity", "units", "group"  # their values can be TLatex

_NON_ASCII_SPACE = r"[\xa0\u1680\u2000-\u200b\u202f\u205f\u3000]"
# Such a character in place of a space that YAML requires: as indentation, after : or before #.
NON_ASCII_SEPARATOR = re.compile(
    rf"""(?:^|\r)(?:[ -]*|[^#'"\r\n]*?(?::|(?={_NON_ASCII_SPACE}+#)))({_NON_ASCII_SPACE})""",
    re.MULTILINE,
)
# A comment that is probably a part of the preceding text: "#mu", "#2" or "# of jets".
AMBIGUOUS_COMMENT = re.compile(r"[ \t]+(#(?:[^\s#\0]| of\b)[^\r\n\0]*)")
# Group 1 is an escape that is also LaTeX, such as \t in \tau. The alternatives before it are not:
# a line continuation, an escaped backslash, quote or slash, a code point, and \n before no letter.
ESCAPE_SEQUENCE = re.compile(
    r"""\\(?:[\r\n]\s*(?:\\ )?|[\\"/xuU]|n(?![A-Za-z]))|(\\[A-Za-z]*.??(?<!\\))"""
)

# The mapping keys and list indices that lead from the top of a document to one value.
type KeyPath = tuple[str | int, ...]


def load_yaml(file: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Return the document in `file`, and the line number of each key and list item.

    The document consists of dicts, lists, strings and None.
    """
    try:
        text = _read_text(file)
        _check_separators(text, file)
        _check_tokens(text, file)
        root_node = yaml.compose(text, yaml.SafeLoader)
        converter = _NodeConverter(file)
        document = converter.convert_node(root_node, ()) if root_node else {}
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        remedy = (
            "Use single quotes around a string with a backslash."
            if "escape" in str(error.problem)
            else "Indent with ASCII spaces, and put single quotes around a string that starts "
            "with *, %, [ or { or contains ': ' or ' #'."
        )
        line = _get_line_number(error.problem_mark)
        raise InputError(
            f"{file}, line {line}: not valid YAML, {error.problem}. {remedy}"
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{file} is not UTF-8 text. Save the YAML file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply, or has a recursive alias.") from None
    return document, converter.line_by_key_path


def _read_text(file: Path) -> str:
    with file.open("rb") as stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{file} exceeds the limit of {MAX_FILE_BYTES:,} bytes for a YAML file.")
    return yaml.reader.Reader(content).prefix(len(content)).removesuffix("\0")


def _check_separators(text: str, file: Path) -> None:
    """Reject a non-ASCII space that YAML would take for a part of a key or of a value."""
    if match := NON_ASCII_SEPARATOR.search(text):
        line, character = len(text[: match.end()].splitlines()), match[1]
        raise InputError(
            f"{file}, line {line}: YAML does not accept a non-breaking or other non-ASCII space "
            f"(U+{ord(character):04X} {unicodedata.name(character)}) as a separator. "
            "Replace it with an ASCII space."
        )


def _check_tokens(text: str, file: Path) -> None:
    """Reject the syntax that silently alters a string: a tag, as in ``!cut``, and an escape."""
    for token in yaml.scan(text):
        location = f"{file}, line {_get_line_number(token.start_mark)}"
        if isinstance(token, yaml.TagToken):
            raise InputError(f"{location}: quote a string that starts with !.")
        if isinstance(token, yaml.ScalarToken) and token.style == '"':
            assert token.start_mark and token.end_mark
            source = text[token.start_mark.index : token.end_mark.index]
            if escape := next(filter(None, ESCAPE_SEQUENCE.findall(source)), None):
                raise InputError(
                    f"{location}: in double quotes, YAML decodes the backslash of '{escape}' as an "
                    "escape sequence. Use single quotes."
                )


def _get_line_number(mark: Any) -> int:
    """Return the line number, from 1, of a PyYAML mark, which can be None."""
    return mark.line + 1 if mark else 1


class _NodeConverter:
    """Convert YAML nodes to Python containers, and collect their line numbers."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.line_by_key_path: dict[KeyPath, int] = {(): 1}

    def convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        if len(self.line_by_key_path) > MAX_VALUE_COUNT:
            raise InputError(
                f"{self.file} expands to more than {MAX_VALUE_COUNT:,} values. "
                "Use * patterns in place of aliases."
            )
        if isinstance(node, yaml.ScalarNode):
            self._check_not_truncated(node, key_path)
            return None if node.tag.endswith(":null") else node.value.strip()
        if isinstance(node, yaml.SequenceNode):
            return self._convert_sequence(node, key_path)
        return self._convert_mapping(node, key_path)

    def _check_not_truncated(self, node: yaml.ScalarNode, key_path: KeyPath) -> None:
        """Reject unquoted text whose remainder YAML would discard as a comment."""
        is_text = "keywords" in key_path or any(key in TEXT_KEYS for key in key_path[-1:])
        mark: Any = node.end_mark
        match = AMBIGUOUS_COMMENT.match(mark.buffer, mark.pointer)
        if is_text and not node.style and match:
            raise InputError(
                f"{self.file}, line {_get_line_number(mark)}: YAML reads '{match[1]}' as a "
                "comment. Put single quotes around the text, with or without that part."
            )

    def _convert_sequence(self, node: yaml.Node, key_path: KeyPath) -> list[Any]:
        for index, item in enumerate(node.value):
            self.line_by_key_path[*key_path, index] = _get_line_number(item.start_mark)
        return [
            self.convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)
        ]

    def _convert_mapping(self, node: yaml.Node, key_path: KeyPath) -> dict[str, Any]:
        """Convert a mapping. Explicit keys override merged keys, and earlier merges later ones."""
        merged_items: dict[str, Any] = {}
        explicit_items = {}
        for key_node, value_node in node.value:
            key, line = str(key_node.value).strip(), _get_line_number(key_node.start_mark)
            if key == MERGE_KEY:
                is_sequence = isinstance(value_node, yaml.SequenceNode)
                for merged_node in value_node.value if is_sequence else [value_node]:
                    if not isinstance(merged_node, yaml.MappingNode):
                        raise InputError(f"{self.file}, line {line}: << requires a mapping.")
                    merged_items = self.convert_node(merged_node, key_path) | merged_items
            elif key in explicit_items:
                raise InputError(f"{self.file}, line {line}: duplicate key {key!r}. Remove one.")
            else:
                self.line_by_key_path[*key_path, key] = line
                explicit_items[key] = self.convert_node(value_node, (*key_path, key))
        return merged_items | explicit_items
