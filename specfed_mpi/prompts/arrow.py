"""Rows of Arrow tables, as the JSON that they were made from."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import JSON, Row


def _restored(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return JSON.decode(value)
    if pyarrow.types.is_struct(kind):
        # A struct has every key that any row has, with nulls for those that this one lacks.
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _restored(value[field.name], field.type) for field in present}
    if hasattr(kind, "value_field"):
        return [_restored(item, kind.value_type) for item in value]
    return value


def arrow_rows(source: str, batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        nested = {
            field.name: field.type
            for field in batch.schema
            if field.type.num_fields or isinstance(field.type, pyarrow.JsonType)
        }
        for stored in batch.to_pylist():
            number += 1
            place = f"{source}, row {number}"
            try:
                restored = {name: _restored(stored[name], kind) for name, kind in nested.items()}
            except ValueError as error:
                raise InputError(f"{place} has a JSON column that is not JSON: {error}") from None
            yield Row(place, stored | restored)
