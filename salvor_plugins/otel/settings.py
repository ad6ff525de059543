"""The `otel` table of the runtime's config."""

from typing import Annotated, Any

from salvor_core import InvalidValue
from salvor_core.specs import ConfigError

from ..validation import Table, must_be
from . import is_sdk_provider


class OtelTable(Table):
    enabled: bool | None = None
    content: bool | None = None
    tracer_provider: Annotated[Any, must_be("a TracerProvider of the SDK", is_sdk_provider)] = None


def read_settings(table: object) -> dict[str, Any]:
    try:
        return OtelTable.read(table, "otel").given()
    except InvalidValue as error:
        raise ConfigError(f"In the configuration, {error}") from None
