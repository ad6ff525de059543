"""What requests may say. Unknown keys are ignored, unless they look like a slip."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from salvor_core import UNSET, Budgets, validate_labels

Seq = Annotated[int, Field(ge=0)]
Limit = Literal["max_steps", "max_tokens", "max_cost_usd", "max_wall_time_seconds"]
Amount = Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0)]
Labels = Annotated[dict[str, str], Field(description="Up to 16; keys of 64 bytes, values of 256.")]


class _Body(BaseModel):
    def given(self, name: str) -> Any:
        """The value of a key for which `null` and absence differ."""
        return getattr(self, name) if name in self.model_fields_set else UNSET


class NewRun(_Body):
    labels: Labels | None = None
    budgets: dict[Limit, Amount] | None = Field(None, description="For the whole run.")

    def options(self) -> dict[str, Any]:
        limits: dict[Any, Any] = self.budgets or {}
        return {
            "labels": self.labels and validate_labels(self.labels),
            "budgets": Budgets(**limits) if limits else None,
        }


class Send(NewRun):
    model_config = ConfigDict(extra="forbid")  # No older client sends keys of its own here.

    agent: str = Field(description="A hash or a name.")
    conversation: str = Field(description="Its name: any text of up to 256 bytes.")
    message: Any
    if_busy: Literal["queue", "interrupt", "reject"] | None = Field(
        None, description="Or else queue."
    )
    message_id: str | None = Field(None, min_length=1, description="Makes it safe to send twice.")
    messages: list[Any] | None = Field(None, description="A history, with the first message.")


class Start(NewRun):
    input: Any = None
    run_id: str | None = Field(None, min_length=1, description="A UUID, or any other text.")


class StartAgent(Start):
    agent: str = Field(description="A hash or a name.")
    after: str | None = Field(None, min_length=1, description="An ended run to go on from.")
    messages: list[Any] | None = Field(None, description="Or a history from elsewhere.")


class StartGraph(Start):
    graph_hash: str


class StartFlow(Start):
    flow: str


class Answer(_Body):
    input: Any = Field(None, description="Left out, it retries a failed call.")


class Resume(Answer):
    wait: Seq | None = Field(None, description="Needed while several waits are open.")


class Signal(_Body):
    name: str = Field(min_length=1)
    payload: Any = None


class Resolve(_Body):
    output: Any = Field(None, description="What the write returned, if it happened.")
    performed: bool | None = Field(None, description="False lets it run again.")
    seq: Seq | None = Field(None, description="Needed while several writes are in doubt.")


class Abandon(_Body):
    reason: str | None = None


class Fork(_Body):
    from_node: str | None = Field(None, description="A top-level node that the run entered.")
    from_seq: Seq | None = Field(None, description="Or the position of a call.")
    acknowledge_writes: list[Seq] | None = None
    replace: StrictBool | None = Field(None, description="Abandon the run first, if it is open.")
    alongside: list[str] | None = Field(None, description="Runs to keep, though they may act too.")
    run_id: str | None = Field(None, min_length=1, description="The id of the fork.")
    dry_run: bool | None = None
