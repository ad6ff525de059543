"""Runs as OpenTelemetry traces, once the SDK is set up. See docs/how-to/tracing.md."""

import logging
import sys

from salvor_core.specs import Config, Observer, hookimpl

logger = logging.getLogger("salvor")


def is_sdk_provider(provider: object) -> bool:
    """Our spans have ids derived from the run, which only the SDK's provider lets us choose.

    Logfire's provider keeps one of those as its `provider`.
    """
    return hasattr(getattr(provider, "provider", provider), "id_generator")


@hookimpl
def salvor_observer(config: Config) -> Observer | None:
    settings = {}
    if "otel" in config:
        from .settings import read_settings

        settings = read_settings(config["otel"])
    # Nobody can have set a provider without importing this.
    if "opentelemetry.trace" not in sys.modules or not settings.get("enabled", True):
        return None
    from opentelemetry.trace import NoOpTracerProvider, ProxyTracerProvider, get_tracer_provider

    provider = settings.get("tracer_provider") or get_tracer_provider()
    if not is_sdk_provider(provider):
        if not isinstance(provider, ProxyTracerProvider | NoOpTracerProvider):
            logger.warning(
                "Runs are not traced, because the tracer provider (%s) is not the OpenTelemetry"
                " SDK's. Set `otel.tracer_provider` to one that is, or `otel.enabled` to false.",
                f"{type(provider).__module__}.{type(provider).__name__}",
            )
        return None
    from .emitter import Emitter

    return Emitter(provider, settings.get("content", False)).observe
