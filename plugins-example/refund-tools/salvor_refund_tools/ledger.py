"""The outside world: a file that stands in for a payment provider and a mail server."""

import json
import os
import time
from pathlib import Path
from typing import Any, Self

from salvor_core import ConfigError
from salvor_core.specs import Config


class Ledger:
    """It records whatever it is asked to, so a refund that was made twice would be here twice."""

    def __init__(self, path: Path, reply_seconds: float = 0) -> None:
        self.path, self.reply_seconds = path, reply_seconds

    @classmethod
    def from_settings(cls, config: Config) -> Self:
        def setting(name: str, default: object) -> Any:
            given = config.get("refund_tools", {}).get(name, default)
            return os.environ.get(f"REFUND_{name.upper()}") or given

        return cls(Path(setting("ledger", "ledger.jsonl")), float(setting("reply_seconds", 0)))

    def check(self) -> None:
        if not self.path.parent.is_dir() or self.path.is_dir():
            raise ConfigError(
                f"The ledger cannot be kept at {self.path}. Name a file in a folder that exists,"
                " as `ledger` under [refund_tools] or in REFUND_LEDGER."
            )

    def record(self, key: str, **entry: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**entry, "key": key}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        time.sleep(self.reply_seconds)  # It has happened, and the caller does not know yet.

    def entries(self) -> list[dict[str, Any]]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def has(self, key: str) -> bool:
        return any(entry["key"] == key for entry in self.entries())
