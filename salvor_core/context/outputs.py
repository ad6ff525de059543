"""What goes into the log for whatever a tool returned."""

from ..log import Failure, Suspend, encode_failure, encode_output, encode_suspension
from ..specs import Tool
from ..values import InvalidValue, Json, SchemaViolation, join_violations, require_schema, to_json


def recorded_output(tool: Tool, output: object) -> Json:
    try:
        if isinstance(output, Suspend):
            require_schema(output.input_schema, "the schema of its Suspend")
            return to_json(encode_suspension(Suspend(str(output.reason), output.input_schema)))
        tool.check_output(recorded := to_json(output))
        return encode_output(recorded)
    except SchemaViolation as error:
        cause = f"does not match its schema: {join_violations(error.violations)}"
        return recorded_failure(unusable(tool, cause))
    except InvalidValue as error:
        return recorded_failure(unusable(tool, f"could not be serialized: {error}"))


def recorded_failure(failure: Failure) -> Json:
    return to_json(encode_failure(failure))


def unusable(tool: Tool, cause: str) -> Failure:
    performed = tool.effect == "write"
    message = f"tool `{tool.name}` produced output that {cause}"
    message += ". The write did happen, and must not be made again" if performed else ""
    return Failure("output_serialization", message, 1, performed)
