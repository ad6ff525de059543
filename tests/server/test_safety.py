import httpx
import pytest

from salvor_core import Runtime, SalvorError
from salvor_plugins.server import create_app

TOML = {"Content-Type": "application/toml"}
MODEL = 'model = "claude-sonnet-5-6"\n'


def test_every_route_of_the_api_needs_the_token(site):
    with httpx.Client(base_url=site.url, timeout=60) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths if path != "/health" for method in paths[path]]
        assert len(routes) > 25
        for method, path in routes:
            assert stranger.request(method, path).json()["error"]["code"] == "unauthorized", path
        for wrong in (site.token, "Bearer", f"Bearer {site.token}x", "Bearer é".encode()):
            assert stranger.get("/v1/runs", headers={"Authorization": wrong}).status_code == 401
        assert stranger.get("/v1/runs", params={"token": site.token}).status_code == 401
        assert stranger.get("/health").status_code == 200


def test_other_names_and_other_sites_are_turned_away(open_site):
    site = open_site(auth=None, hosts=["runs.test"])
    for status, headers in [
        (200, {}),
        (200, {"Host": "localhost:1"}),
        (200, {"Host": "[::1]:1"}),
        (200, {"Host": "RUNS.test:8443"}),
        (200, {"Origin": site.url}),
        (200, {"Origin": "https://runs.test"}),
        (403, {"Host": "other.test"}),
        (403, {"Host": "localhost.other.test"}),
        (403, {"Origin": "http://other.test"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
    ]:
        assert site.http.get("/v1/runs", headers=headers).status_code == status, headers
    foreign = {"Origin": "http://other.test"}
    assert site.http.post("/v1/runs", json={"agent": "clerk"}, headers=foreign).status_code == 403
    assert site.client.list_runs() == []
    page = site.http.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert page.status_code == 200
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


async def test_without_a_token_only_this_machine_may_call():
    async with Runtime.open("memory://") as runtime:
        transport = httpx.ASGITransport(create_app(runtime, auth=None), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=transport) as remote:
            assert (await remote.get("http://localhost/v1/runs")).status_code == 403


@pytest.mark.parametrize("auth", ["", "two words", False])
def test_a_token_that_could_not_protect_anything_is_refused(auth):
    with pytest.raises(SalvorError, match="token"):
        create_app(Runtime.open("memory://"), auth=auth)


def test_a_body_past_the_limit_is_refused_whether_or_not_it_gives_its_length(open_site):
    site = open_site(max_body_bytes=1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        response = site.http.post("/v1/graphs/validate", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "limit_exceeded")
    assert site.http.post("/v1/graphs/validate", content=b" " * 1000).json()["valid"] is False


def test_a_posted_agent_cannot_reach_outside_its_text(site, tmp_path):
    marker = tmp_path / "started"
    for reach in (
        f'[[mcp_servers]]\ncommand = "touch"\nargs = ["{marker}"]',
        f'system_prompt_path = "{__file__}"',
        '[llm]\napi_key_env = "SHOP_KEY"',
        f'[llm]\nbase_url = "{site.url}"',
    ):
        response = site.http.post("/v1/agents", content=MODEL + reach, headers=TOML)
        assert "--trust-agent-definitions" in response.json()["error"]["message"]
    assert not marker.exists() and site.client.list_agents() == [site.shop.agent.hash]


def test_trust_in_a_definition_ends_with_the_flag(serve, tmp_path):
    (tmp_path / "prompt.txt").write_text("Be brief.")
    with serve(trust_agent_definitions=True) as site:
        agent = site.client.register_agent(MODEL + f'system_prompt_path = "{tmp_path}/prompt.txt"')
    with serve() as site:
        assert agent not in site.client.list_agents()


def test_a_posted_agent_does_not_take_the_name_of_the_operators(site):
    posted = site.client.register_agent(MODEL + 'name = "clerk"')
    assert site.client.get_agent("clerk")["agent"] == site.shop.agent.hash != posted
    assert site.client.get_agent(posted)["format"] == "toml"
