"""What an operation can raise: failures, which are recorded, and misuse of a context."""

from ..log import AnyEvent, Failure
from ..values import Json, SalvorError


class ErrorStands(BaseException):
    """Ends a lane with the failure that the log holds for it, though its code no longer fails."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class CallFailed(SalvorError):
    """A recorded failure. Left uncaught, it parks the run, and `resume` makes the call afresh.

    If the run has gone on since the call, as in a `finally` block, it fails instead.
    """

    code = "call_failed"

    def __init__(
        self,
        failure: Failure,
        event: AnyEvent | None = None,
        *,
        retry_in: float | None = None,
        output_schema: Json = True,
    ) -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.event = event  # The outcome that a retry would replace, if one could.
        self.examined = False  # Whether code has looked at the `Result` that holds it.
        self.node: str | None = None  # The graph node that made the call, if one did.
        self.retry_in = retry_in  # Seconds after which a worker retries unasked.
        self.output_schema = output_schema  # What a replacement output must match.
        self.retry_schema: Json = True  # What an answer that asks for a retry must match.


class ToolFailed(CallFailed):
    """The output of a failed tool call was read."""


class ModelFailed(CallFailed):
    """A model call failed, and its retries are used up."""


class BudgetExhausted(CallFailed):
    """A budget that is set to fail, rather than park, was reached."""


class ChildFailed(CallFailed):
    """A child run failed or was abandoned. It has ended for good, so uncaught, this run fails."""

    def __init__(self, failure: Failure, run_id: str, state: str) -> None:
        super().__init__(failure)
        self.run_id, self.state = run_id, state


class Expired(SalvorError):
    """A wait reached its deadline with no answer. This is recorded, and is not a refusal."""

    code = "expired"


class ContextError(SalvorError):
    """A `RunCtx` was used in a way that could not be replayed."""

    code = "context_misuse"


class OperationCancelled(ContextError):
    """An operation was cancelled from inside the flow."""

    def __init__(self, run_id: str) -> None:
        super().__init__(
            f"In run {run_id}, an operation was cancelled. A timeout of the flow's own cannot be"
            " replayed; give the tool or the wait a timeout= instead."
        )
