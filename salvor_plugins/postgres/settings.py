"""The `postgres` table of the runtime's config."""

import os
from typing import Any

from salvor_core import InvalidValue
from salvor_core.specs import Config, ConfigError

from ..tables import SECONDS, VARIABLE, Shape, checked, whole

_SHAPE: Shape = {
    "connections": whole(1, 1000),
    "direct_url_env": VARIABLE,
    "lease_seconds": SECONDS,
    "presume_dead_after_seconds": SECONDS,
    "retry_seconds": SECONDS,
}


def options_from(config: Config) -> dict[str, Any]:
    """Keyword arguments for `PostgresStore`."""
    try:
        options: dict[str, Any] = checked(config.get("postgres", {}), _SHAPE, "postgres")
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
