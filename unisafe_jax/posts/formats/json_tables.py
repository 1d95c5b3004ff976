"""Reads JSON Lines, and the JSON documents that pandas, Label Studio and datasets write."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.posts.columns import DEFAULT_COLUMN_NAMES
from unisafe_jax.posts.limits import MAX_LINE_CHARACTERS
from unisafe_jax.posts.parse_errors import ParseErrorCollector
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table import Rows, Source, normalize_column_name
from unisafe_jax.posts.table_io import parse_file_name, read_text_lines

SUFFIXES = (".jsonl", ".ndjson", ".json")
# A whole document may be a single line.
_MAX_DOCUMENT_LINE_CHARACTERS = 2**31
# Byte-order marks, the null bytes of UTF-16 and UTF-32, and whitespace.
_LEADING_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
_CONTENT_COLUMNS = (*DEFAULT_COLUMN_NAMES["text"], *DEFAULT_COLUMN_NAMES["image"])
# Numbers stay strings, so that ids keep every digit. pandas writes a missing value as NaN.
_create_decoder = partial(
    json.JSONDecoder, parse_int=str, parse_float=str, parse_constant=lambda _: None
)


def read(file: IO[bytes], source: Source) -> Rows:
    """Returns the rows of JSON Lines or of one document. The content decides which it is."""
    read_lines = partial(read_text_lines, file, source.path, source.encoding)
    is_array = file.read(100).lstrip(_LEADING_BYTES).startswith(b"[")
    expects_document = is_array or parse_file_name(source.path.name).suffix == ".json"
    max_line_length = _MAX_DOCUMENT_LINE_CHARACTERS if expects_document else MAX_LINE_CHARACTERS
    if _is_json_lines(read_lines(max_line_length)):
        return _parse_json_lines(read_lines(), source)
    document = _parse_document("".join(read_lines(max_line_length)), source)
    if not expects_document and _is_post(document):  # JSON Lines with a single line.
        return _parse_json_lines(read_lines(), source)
    records = map(_flatten_label_studio_task, _extract_records(document, source))
    return ((f"row {row_number}", record) for row_number, record in enumerate(records, 1))


def _is_json_lines(lines: Iterator[str]) -> bool:
    """Returns whether the file is blank, or its first two non-blank lines each start an object."""
    first_lines = [line.strip() for line in itertools.islice(filter(str.strip, lines), 2)]
    if len(first_lines) == 1:
        return False
    # A brace on a line by itself starts an indented document.
    return all(line.startswith("{") and line != "{" for line in first_lines)


def _parse_json_lines(lines: Iterator[str], source: Source) -> Rows:
    errors = ParseErrorCollector(source.path, "Each line must be one JSON object.")
    decoder = _create_decoder()
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = _flatten_label_studio_task(decoder.decode(line))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            errors.add_error(f"line {line_number}: {reason} in {quote_truncated(line.strip())}")
        else:
            yield f"line {line_number}", record
    errors.raise_if_errors()


def _parse_document(text: str, source: Source) -> Any:
    try:
        return _create_decoder(object_pairs_hook=_build_unique_dict).decode(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source.path} is not valid JSON: {error}.") from None


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Rejects a repeated key, which would silently drop a post if the keys are ids."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((repeated_key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote_truncated(repeated_key)} repeats")
    return result


def _is_post(record: Any) -> bool:
    """Returns whether `record` is an object with a string in a default text or image column."""
    return isinstance(record, dict) and any(
        normalize_column_name(key) in _CONTENT_COLUMNS and isinstance(value, str)
        for key, value in record.items()
    )


def _extract_records(document: Any, source: Source) -> Iterable[Any]:
    """Returns a document's records. `Table.extend` reports any that is not a dictionary."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or _is_post(document):
        return [document]

    # pandas' orient="split": {"columns": [...], "index": [...], "data": [[...], ...]}.
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        records = (_build_record(document["columns"], row, source) for row in document["data"])
        return _add_index_ids(document.get("index"), records)

    record_lists = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    has_column_keys = any(normalize_column_name(key) in source.header_names for key in document)
    # {"train": [record, ...], "test": [record, ...]}.
    if any(map(infer_split_name, record_lists)):
        return _add_split_names(record_lists)
    # {"version": 1, "posts": [record, ...]}.
    if len(record_lists) == 1 and not has_column_keys:
        (record_list,) = record_lists.values()
        return record_list

    value_types = {type(value) for value in document.values()}
    # pandas' default, orient="columns": {column: {index: value}}.
    if value_types == {dict} and has_column_keys:
        return _transpose_indexed_columns(document)
    # {id: record}.
    if value_types == {dict}:
        return itertools.starmap(_add_default_id, document.items())
    # {column: [value, ...]}.
    if value_types == {list} and len(document) > 1:
        return _transpose_column_lists(document, source)
    return [document]


def _build_record(columns: list[Any], row: Any, source: Source) -> Any:
    if not isinstance(row, list):
        return row
    if len(row) != len(columns):
        raise UserError(
            f"{source.path} has {len(columns)} columns, but the row {quote_truncated(row)} has "
            f"{len(row)} values."
        )
    return dict(zip(map(str, columns), row, strict=True))


def _add_split_names(records_by_split: dict[str, list[Any]]) -> Iterator[Any]:
    for split, records in records_by_split.items():
        for record in records:
            yield {"split": split} | record if isinstance(record, dict) else record


def _transpose_indexed_columns(columns: dict[str, dict[str, Any]]) -> Iterable[Any]:
    index = list(dict.fromkeys(itertools.chain.from_iterable(columns.values())))
    records = ({name: cells.get(key) for name, cells in columns.items()} for key in index)
    return _add_index_ids(index, records)


def _transpose_column_lists(columns: dict[str, list[Any]], source: Source) -> Iterable[Any]:
    if len(set(map(len, columns.values()))) > 1:
        raise UserError(
            f"{source.path} has columns of different lengths. Write one object per post."
        )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _add_index_ids(index: Any, records: Iterable[Any]) -> Iterable[Any]:
    """Uses a DataFrame's index as the ids, unless it has duplicates or is the default 0, 1, 2..."""
    keys = list(map(str, index)) if isinstance(index, list) else []
    if len(set(keys)) < len(keys) or keys == list(map(str, range(len(keys)))):
        return records
    # Records past the end of the index get an empty id, which is reported instead of dropped.
    padded_keys = itertools.chain(keys, itertools.repeat(""))
    return map(_add_default_id, padded_keys, records, strict=False)


def _add_default_id(post_id: str, record: Any) -> Any:
    """Returns `record` with `post_id`, unless it already has an id column."""
    if not isinstance(record, dict):
        return record
    has_id = any(normalize_column_name(key) in DEFAULT_COLUMN_NAMES["id"] for key in record)
    return record if has_id else {"id": post_id} | record


def _flatten_label_studio_task(record: Any) -> Any:
    """Returns a task's id and data, and a list of votes per question. Other records pass as is."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)} if not _is_post(record):
            return {"id": record.get("id")} | data | _collect_votes(annotations)
    return record


def _collect_votes(annotations: list[Any]) -> dict[str, list[str]]:
    votes_by_question = defaultdict(list)
    for annotation in annotations:
        for result in _get_annotation_results(annotation):
            match result:
                case {"from_name": str(question), "value": {"choices": list(choices)}}:
                    votes_by_question[question].append(" and ".join(map(str, choices)))
    return votes_by_question


def _get_annotation_results(annotation: Any) -> list[Any]:
    match annotation:
        case {"result": list(results)} if not annotation.get("was_cancelled"):
            return results
    return []
