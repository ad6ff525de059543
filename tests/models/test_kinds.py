"""The failures that an agent can get past, in the words of each server."""

# ruff: noqa: E501

import json

import pytest
from models.standin import Raw, sse
from models.vendors import Chat, Messages, Responses, chunk

from salvor_core.specs import ModelError

PICTURE = {"type": "image", "source": {"type": "url", "url": "https://pictures.invalid/a.png"}}


def said(message, **fields):
    return {"error": {"message": message, **fields}}


async def error_of(model, answer, content="Hi"):
    model.server.queued.append(answer)
    with pytest.raises(ModelError) as raised:
        await model.ask([{"role": "user", "content": content}])
    return raised.value


def http(status, body):
    return Raw(json.dumps(said(body) if isinstance(body, str) else body).encode(), status)


TOO_LONG = [
    (400, "prompt is too long: 210000 tokens > 200000 maximum", 200_000),
    (400, "input length and `max_tokens` exceed context limit: 197000 + 8192 > 200000", 200_000),
    (413, said("Request exceeds the maximum size", type="request_too_large"), None),
    (413, "<html>Entity Too Large</html>", None),
    (400, "This model's maximum context length is 128000 tokens. However, your", 128_000),
    (400, said("Your input exceeds the context window of this model."), None),
    (400, said("No.", code="context_length_exceeded"), None),
    (400, "Input tokens exceed the configured limit of 272,000 tokens.", 272_000),
    (400, "Invalid 'input[3].output': string too long. Expected a string with maximum", None),
    (400, [said("The input token count (12) exceeds the maximum number of tokens allowed (9).")], 9),
    (400, {"message": "Prompt contains 40 tokens, too large for model with 32 maximum context length"}, 32),
    (400, said("Provider returned error", metadata={"raw": "prompt is too long: 9 tokens > 8"}), 8),
    (400, "'max_tokens' is too large: 32000. This model's maximum context length is 4096", 4096),
    (400, "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=4096.", 4096),
    (400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096", 4096),
    (400, "request (5000 tokens) exceeds the available context size (4096 tokens)", 4096),
    (400, said("the request exceeds the available context size", n_ctx=2048), 2048),
    (500, "Context size has been exceeded.", None),
    (400, {"error": "prompt too long; exceeded max context length by 4 tokens"}, None),
    (400, {"error": "This model's maximum prompt length is 131072 but the request"}, 131_072),
    (400, "Please reduce the length. Current length is 9000 while limit is 8192", 8192),
    (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193.", 8193),
]  # fmt: skip
REPLY_LIMIT = [
    (400, "max_tokens: 99000 > 64000, which is the maximum allowed number of output", 64_000),
    (400, "max_tokens is too large: 32000. This model supports at most 4096 completion tokens", 4096),
    (400, "Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 99", 99),
    (400, "`max_tokens` must be less than or equal to `8192`, less than the `context_window`", 8192),
    (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
    (400, "it has a maxOutputTokens value of 32000 but the supported range is from 1 (inclusive) to 8193 (exclusive)", 8192),
    (400, "max_tokens is too large", None),
]  # fmt: skip
RETIRED = [
    (404, said("model: claude-2", type="not_found_error")),
    (404, said("No access.", code="model_not_found")),
    (404, said("The API deployment does not exist.", code="DeploymentNotFound")),
    (404, [said("models/gemini-pro-vision is not found for API version v1beta")]),
    (400, "The model `llama3-8b` has been decommissioned and is no longer supported."),
    (400, {"message": "Invalid model: mistral-tiny", "type": "invalid_model"}),
    (400, "Model Not Exist"),
    (400, "acme/big is not a valid model ID"),
    (404, "The model `qwen` does not exist."),
    (404, 'model "qwen3" not found, try pulling it first'),
]
SLIPS = [
    (400, said("Failed to call a function: prompt is too long", code="tool_use_failed")),
    (500, "Failed to parse input at pos 12: <tool_call>{"),
    (500, "error parsing tool call: raw='{'"),
]
OTHERS = [
    (413, "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 9000"),
    (429, "Request too large for gpt-4o. The input or output tokens must be reduced."),
    (402, "This request requires more credits, or fewer max_tokens."),
    (400, "`temperature` is deprecated for this model."),
    (400, "`max_tokens` must be greater than `thinking.budget_tokens`"),
    (400, "Invalid 'user': string too long. Expected a string with maximum length 64"),
    (400, "tools.0.custom.input_schema: the property image is not valid"),
    (404, "Not Found"),
    (503, "The image service is overloaded"),
]
ATTACHMENTS = [
    (400, "messages.2.content.0.image.source.base64: image exceeds 5 MB maximum"),
    (400, "messages.0.content.0.pdf.source.base64.data: The PDF specified was not valid."),
    (400, "unknown variant `image_url`, expected `text`"),
    (400, "messages[1].content must be a string"),
    (404, "No endpoints found that support image input"),
    (500, "image input is not supported - hint: you may need to provide the mmproj"),
]


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        ("too_long", TOO_LONG),
        ("reply_limit", REPLY_LIMIT),
        ("retired", RETIRED),
        ("slip", SLIPS),
        ("attachment", ATTACHMENTS),
        (None, OTHERS),
    ],
)
async def test_a_refusal_is_named_with_the_limit_that_it_states(link, kind, cases):
    model = link(Chat())
    for status, body, *limit in cases:
        error = await error_of(model, http(status, body), [PICTURE])
        assert (error.kind, error.limit) == (kind, limit[0] if limit else None), body
        if kind:
            assert error.retryable == error.billed == (kind == "slip")


async def test_no_attachment_is_blamed_in_a_request_that_has_none(link):
    assert (await error_of(link(Chat()), http(400, "image is not a setting"))).kind is None


@pytest.mark.parametrize(
    ("vendor", "event", "kind"),
    [
        (Messages, {"type": "error", **said("prompt is too long")}, "too_long"),
        (Responses, {"type": "error", "code": "context_length_exceeded"}, "too_long"),
        (Responses, {"type": "response.failed", "response": said("model_not_found")}, "retired"),
        (Chat, said("No.", type="invalid_request_error", code="tool_use_failed"), "slip"),
        (Chat, chunk({}, "function_call_filter: MALFORMED_FUNCTION_CALL"), "slip"),
        (
            Chat,
            {"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_RESPONSE"}]},
            "slip",
        ),
    ],
)
async def test_a_failure_inside_a_stream_is_named_too(link, vendor, event, kind):
    error = await error_of(link(vendor()), Raw(sse([event])))
    assert error.kind == kind
    assert error.retryable == error.billed == (kind == "slip")
