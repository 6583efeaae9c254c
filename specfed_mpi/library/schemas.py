"""Lets a pydantic model stand for a JSON schema, and makes its instances from the output."""

import warnings
from typing import Any, TypeGuard

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]
Models = dict[type[BaseModel], Schema]  # A call has used these models, for these schemas.


class _WithoutExtraKeys(GenerateJsonSchema):
    """By default a model drops the keys that it does not know, so writing them would be waste."""

    def model_schema(self, schema: Any) -> Schema:
        made = super().model_schema(schema)
        return {"additionalProperties": False} | made if "properties" in made else made


def is_model(value: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(value, type) and issubclass(value, BaseModel)


def schema_of(model: type[BaseModel], models: Models) -> Schema:
    """Notes the model in `models`."""
    if model not in models:
        models[model] = model.model_json_schema(schema_generator=_WithoutExtraKeys)
    return models[model]


def with_instance(row: dict[str, Any], schema: Schema | None, models: Models) -> dict[str, Any]:
    """If the row's schema came from a model, `parsed` becomes an instance of that model."""
    model = next((model for model in reversed(models) if models[model] == schema), None)
    if not model or "parsed" not in row:
        return row
    try:
        return row | {"parsed": model.model_validate_json(row.get("content", row["text"]))}
    except ValidationError as error:  # A model's validators can ask for more than its schema.
        reason = error.errors()[0]["msg"]
        message = f"{model.__name__} refused a sample, so its parsed is None. {reason}"
        warnings.warn(message, stacklevel=2)
        return row | {"parsed": None}
