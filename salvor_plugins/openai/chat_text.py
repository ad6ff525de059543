"""Tells a Chat Completions reply's text from the reasoning that some servers put in `content`."""

from salvor_core import Json

_TAGS = {"<think>": "</think>", "<thought>": "</thought>"}


class Content:
    """`content` is text or a list of parts. Text may open with reasoning between tags."""

    def __init__(self) -> None:
        self._said: list[str] = []
        self._opening = ""  # Text that is held back, as it may be or is reasoning.
        self._deciding = True
        self._thoughts: list[str] = []
        self._signature: Json = None

    def add(self, content: Json) -> str:
        """Take a delta, and return the reply text in it."""
        if isinstance(content, list):
            return "".join(map(self.add, content))
        match content:
            case str(text) | {"type": "text" | "output_text", "text": str(text)}:
                self._said.append(text := self._after_reasoning(text) if self._deciding else text)
                return text
            case {"type": "thinking", "thinking": list(parts)}:  # Mistral
                self._thoughts += [part.get("text") or "" for part in parts]
                self._signature = content.get("signature") or self._signature
            case None | {"type": str()}:
                pass
            case _:
                raise TypeError("`content` is neither text nor a list of parts")
        return ""

    def end(self) -> str:
        """The text that was held back, and has turned out not to be reasoning."""
        if not self._deciding or self._closing() is not None:
            return ""
        self._said.append(text := self._release())
        return text

    @property
    def text(self) -> str:
        return "".join(self._said)

    @property
    def reasoning(self) -> dict[str, Json]:
        """What `content_of` needs to send the reasoning back."""
        found: dict[str, Json] = {"tagged": self._opening} if self._opening else {}
        if self._thoughts or self._signature:
            thinking = [{"type": "text", "text": "".join(self._thoughts)}]
            signed = {"signature": self._signature} if self._signature else {}
            found["part"] = {"type": "thinking", "thinking": thinking, **signed}
        return found

    def _after_reasoning(self, text: str) -> str:
        self._opening += text
        if (closing := self._closing()) is None:
            start = self._opening.lstrip()
            return "" if any(tag.startswith(start) for tag in _TAGS) else self._release()
        rest = self._opening.partition(closing)[2].lstrip()
        if rest:
            self._opening, self._deciding = self._opening.removesuffix(rest), False
        return rest

    def _closing(self) -> str | None:
        start = self._opening[:200].lstrip()
        return next((closing for tag, closing in _TAGS.items() if start.startswith(tag)), None)

    def _release(self) -> str:
        text, self._opening, self._deciding = self._opening, "", False
        return text


def content_of(text: str, reasoning: dict[str, Json]) -> Json:
    """The `content` that sends a reply back, as the server wrote it."""
    text = reasoning.get("tagged", "") + text
    if "part" not in reasoning:
        return text
    return [reasoning["part"], *([{"type": "text", "text": text}] if text else ())]
