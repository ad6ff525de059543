"""Where keys come from, where they go, and how they are renewed."""

import asyncio
import sys

import pytest
from models.standin import StandIn, failure
from models.vendors import KEY, Chat, Messages, Responses

from salvor_core import Agent, Runtime
from salvor_core.specs import ConfigError, ModelError
from salvor_plugins.providers import client_for
from salvor_plugins.providers.catalog import BUILT_IN

REQUEST = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_in_the_configuration_renews_a_refused_key(vendor, is_async):
    keys = iter(["expired", KEY])

    async def later():
        return next(keys)

    with StandIn(vendor()) as server:
        table = {"base_url": server.url, "api_key": later if is_async else keys.__next__}
        config = dict.fromkeys(("anthropic", "openai", "vllm"), table | {"context_window": 99_000})
        async with Runtime.open("memory://", config=config) as runtime:
            run = await runtime.start(Agent(vendor.model), "Hi")
            history = str(await runtime.history(run.id))
    assert (run.output, len(server.requests)) == ("Hello.", 2)
    assert "expired" not in history and KEY not in history


async def test_a_key_is_renewed_only_once_and_neither_is_quoted(link):
    model = link(Chat(), api_key=iter(["s3cret-1", "s3cret-2"]).__next__)
    model.server.queued.append(failure(401, "neither s3cret-1 nor s3cret-2"))
    model.server.vendor.check = lambda headers, body: None
    model.server.queued *= 2
    with pytest.raises(ModelError, match=r"neither \[redacted\] nor \[redacted\]"):
        await model.ask()
    assert len(model.server.requests) == 2


async def test_a_commands_key_is_kept_until_it_is_refused(link, tmp_path):
    (key := tmp_path / "key").write_text(KEY)
    script = "import sys; print(open(sys.argv[1]).read()); open(sys.argv[2], 'a').write('x')"
    command = [sys.executable, "-c", script, str(key), str(runs := tmp_path / "runs")]
    model = link(Chat(), api_key=None, api_key_command=command)
    await asyncio.gather(model.ask(), model.ask())
    assert runs.read_text() == "x"
    key.write_text("rotated")
    model.server.vendor.key = "rotated"
    await asyncio.gather(model.ask(), model.ask())
    assert runs.read_text() == "xx"


async def test_a_file_is_read_for_each_call(link, tmp_path):
    model = link(Messages(), api_key=None, api_key_file=(file := tmp_path / "key"))
    with pytest.raises(ConfigError, match="cannot read `api_key_file`"):
        model.client.check()
    for key in ("first", "second"):
        file.write_text(f"{key}\n")
        model.server.vendor.key = key
        await model.ask()
    assert not model.server.rejections


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ({"api_key": lambda: {}["s3cret"]}, "failed with KeyError"),
        ({"api_key": lambda: {"token": "s3cret"}}, "gave no key"),
        ({"api_key_command": [sys.executable, "-c", "exit('s3cret')"]}, "exited with status 1"),
        ({"api_key_command": "no-such-program s3cret"}, "failed with FileNotFoundError"),
    ],
)
async def test_a_source_that_fails_is_named_and_not_quoted(link, source, complaint):
    model = link(Chat(), **{"api_key": None} | source)
    with pytest.raises(ModelError, match=complaint) as raised:
        await model.ask()
    assert "s3cret" not in str(raised.value) and not raised.value.billed
    assert not model.server.requests


async def test_each_prefix_sends_its_own_key_and_no_other(link, monkeypatch):
    for provider in BUILT_IN.values():
        monkeypatch.setenv(provider.key_envs[0], f"<{provider.key_envs[0]}>")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    for name, provider in BUILT_IN.items():
        vendor = {"messages": Messages, "responses": Responses, "chat": Chat}[provider.api]()
        model = link(vendor, f"{name}:org/m:1", api_key=None)
        with pytest.raises(ModelError):  # The stand-in wants a key of its own.
            await model.ask()
        (headers,), (body,) = model.server.headers, model.server.requests
        assert [v[v.index("<") :] for v in headers.values() if "<" in v] == [
            f"<{provider.key_envs[0]}>"
        ]
        assert ("openai-project" in headers, body["model"]) == ("openai" in name, "org/m:1")


@pytest.mark.parametrize("model", ["openai-chat:m", "ollama:m", "no-prefix"])
def test_a_providers_variables_do_not_go_to_another_vendors_server(model, monkeypatch):
    for name in ("OPENAI_API_KEY", "OLLAMA_API_KEY", "ANTHROPIC_API_KEY", "MINE"):
        monkeypatch.setenv(name, "made-up")
    url = BUILT_IN["groq"].base_url
    with pytest.raises(ConfigError, match="`api_key_env`, since its `base_url` belongs to `groq`"):
        client_for(model, base_url=url).check()
    client_for(model, base_url=url, api_key_env="MINE").check()


async def test_a_table_of_ones_own_gets_no_key_for_having_a_vendors_name(link, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    config = {"groq": {"api": "chat", "base_url": "https://own.invalid"}}
    with pytest.raises(ModelError, match="no key was sent"):
        await link(Chat(), "groq:m", config=config, api_key=None).ask()


async def test_the_sdks_variables_become_headers_below_the_settings(link, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: a:b\nX-Site: env")
    model = link(Responses(), headers={"X-Site": "mine"})
    await model.ask()
    expected = {"openai-organization": "org-1", "x-team": "a:b", "x-site": "mine"}
    assert model.server.headers[0].items() >= expected.items()


OLD, NEW = "?api-version=2024-10-21", "?api-version=2025-04-01-preview"


@pytest.mark.parametrize(
    ("model", "endpoint", "version", "path"),
    [
        ("azure:d", "/", None, "/openai/v1/responses"),
        ("azure-chat:d", "/openai/v1/", None, "/openai/v1/chat/completions"),
        ("azure:d", "", NEW[13:], f"/openai/responses{NEW}"),
        ("azure:d", f"/openai/responses{NEW}", None, f"/openai/responses{NEW}"),
        ("azure:a/b", "", OLD[13:], f"/openai/deployments/a%2Fb/chat/completions{OLD}"),
        ("azure:d", *[f"/openai/deployments/e/chat/completions{NEW}", None], None),
    ],
)
async def test_azure_takes_each_form_of_url(model, endpoint, version, path, monkeypatch):
    path = path or endpoint
    vendor = Responses() if "responses" in path else Chat()
    vendor.path, vendor.key = path, None
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    with StandIn(vendor) as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url + endpoint)
        for key in (None, lambda: "entra"):
            client = client_for(model, api_version=version, api_key=key)
            await client.complete(REQUEST | {"model": model}, lambda text: None)
            await client.close()
    assert [(h.get("api-key"), h.get("authorization")) for h in server.headers] == [
        (KEY, None),
        (None, "Bearer entra"),
    ]
