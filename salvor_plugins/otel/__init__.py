"""Runs as OpenTelemetry traces, once the SDK is set up. See docs/how-to/tracing.md."""

import sys

from salvor_core import InvalidValue
from salvor_core.specs import Config, ConfigError, Observer, hookimpl

from ..tables import BOOLEAN, Kind, checked

_PROVIDER = Kind("a TracerProvider of the SDK", lambda value: hasattr(value, "id_generator"))
_SETTINGS = {"enabled": BOOLEAN, "content": BOOLEAN, "tracer_provider": _PROVIDER}


@hookimpl
def salvor_observer(config: Config) -> Observer | None:
    try:
        settings = checked(config.get("otel", {}), _SETTINGS, "otel")
    except InvalidValue as error:
        raise ConfigError(f"In the configuration, {error}") from None
    # Nobody can have set up the SDK without importing it.
    if "opentelemetry.sdk.trace" not in sys.modules or not settings.get("enabled", True):
        return None
    from opentelemetry.trace import get_tracer_provider

    provider = settings.get("tracer_provider") or get_tracer_provider()
    if not _PROVIDER.accepts(provider):
        return None
    from .emitter import Emitter

    return Emitter(provider, settings.get("content", False)).observe
