"""Posted agents that share a name or a hash."""

MODEL = 'model = "claude-sonnet-5-6"\n'


def test_posted_agents_with_one_hash_keep_their_names(serve):
    texts = {
        name: f'{MODEL}name = "{name}"\nmax_response_tokens = {n}'
        for n, name in enumerate(["short", "long"], 10)
    }
    with serve() as site:
        (shared,) = {site.client.register_agent(text) for text in texts.values()}
    with serve() as site:
        assert {name: site.client.get_agent(name)["definition"] for name in texts} == texts
        refused = site.http.post("/v1/runs", json={"agent": shared, "input": "Hello"})
        assert refused.status_code == 409 and all(name in refused.text for name in texts)


def test_a_name_stands_for_the_version_that_was_posted_last(serve):
    old, new = (f'{MODEL}name = "desk"\nsystem_prompt = "{prompt}"' for prompt in ("Old.", "New."))
    with serve() as site:
        for text in (old, new, old):
            posted = site.client.register_agent(text)
            assert site.client.get_agent("desk")["agent"] == posted
    with serve() as site:
        assert site.client.get_agent("desk")["definition"] == old
