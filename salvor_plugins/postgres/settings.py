"""The `postgres` table of the runtime's config."""

import os
from typing import Annotated, Any

from salvor_core import InvalidValue
from salvor_core.specs import Config, ConfigError

from ..validation import Seconds, Table, Variable, whole


class PostgresTable(Table):
    connections: Annotated[int, whole(1, 1000)] | None = None
    direct_url_env: Variable | None = None
    lease_seconds: Seconds | None = None
    presume_dead_after_seconds: Seconds | None = None
    retry_seconds: Seconds | None = None


def options_from(config: Config) -> dict[str, Any]:
    """Keyword arguments for `PostgresStore`."""
    try:
        options = PostgresTable.read(config["postgres"], "postgres").given()
    except InvalidValue as error:
        raise ConfigError(f"In the settings, {error}.") from None
    if variable := options.pop("direct_url_env", None):
        if not os.environ.get(variable):
            raise ConfigError(
                f"`postgres.direct_url_env` names {variable}, which is not set. Set it to a URL"
                " that reaches Postgres without a pooler."
            )
        options["direct_url"] = os.environ[variable]
    return options
