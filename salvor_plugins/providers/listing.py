"""A model's entry in the list that comes with genai-prices. Loading the list takes a moment."""

from typing import TYPE_CHECKING, NamedTuple

from .catalog import Provider

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# The list still has this alias as an older model, at nearly three times the price.
_ALIASES = {("mistral", "mistral-large-latest"): "mistral-large-4"}


class Entry(NamedTuple):
    vendor: str
    name: str  # As the list is asked for it.
    model: "ModelInfo"


def entry_for(provider: Provider, model_id: str, base_url: object) -> Entry | None:
    """A provider of the user's own is known by its URL. A self-hosted model is never listed."""
    vendor, url = provider.vendor, None
    if vendor is None:
        if provider.self_hosted or not str(base_url).startswith("https://"):
            return None
        url = str(base_url)
        if url.startswith("https://bedrock-mantle."):  # The list knows only Bedrock's older host.
            vendor = "aws"
    from genai_prices.data_snapshot import get_snapshot

    snapshot, name = get_snapshot(), model_id.removeprefix("models/")
    try:
        listed = snapshot.find_provider(None, vendor, url)
        name = _ALIASES.get((listed.id, name), name)
        return Entry(listed.id, name, snapshot.find_provider_model(name, listed, None, None)[1])
    except LookupError:
        return None
