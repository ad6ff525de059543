"""Runs as OpenTelemetry traces, once the SDK is set up. See docs/how-to/tracing.md."""

import sys

from salvor_core.specs import Config, Observer, hookimpl


def is_sdk_provider(provider: object) -> bool:
    """Our spans have ids derived from the run, which only the SDK's provider lets us choose."""
    return hasattr(provider, "id_generator")


@hookimpl
def salvor_observer(config: Config) -> Observer | None:
    settings = {}
    if "otel" in config:
        from .settings import read_settings

        settings = read_settings(config["otel"])
    # Nobody can have set up the SDK without importing it.
    if "opentelemetry.sdk.trace" not in sys.modules or not settings.get("enabled", True):
        return None
    from opentelemetry.trace import get_tracer_provider

    provider = settings.get("tracer_provider") or get_tracer_provider()
    if not is_sdk_provider(provider):
        return None
    from .emitter import Emitter

    return Emitter(provider, settings.get("content", False)).observe
