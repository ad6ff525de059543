import pytest

from salvor_core import Agent, InvalidValue, Runtime, document, image, tool
from salvor_core.testing import ScriptedModel, calls


async def test_paths_bytes_and_urls_reach_the_model_as_blocks(tmp_path):
    (tmp_path / "cat.JPG").write_bytes(b"cat")
    (tmp_path / "notes.md").write_bytes("é".encode("utf-8-sig"))
    scan = tool(effect="read", name="scan")(lambda: document(b"pdf", "application/pdf"))
    agent = Agent("m", tools=[scan], client=ScriptedModel([calls("scan"), "ok"]))
    given = [
        image(tmp_path / "cat.JPG"),
        image("https://example.com/dog"),
        document(str(tmp_path / "notes.md"), title="Notes"),
    ]
    async with Runtime.open("memory://") as runtime:
        await runtime.start(agent, ["Compare.", *given])
    asked, _, result = agent.client.requests[-1]["messages"]
    blocks = asked["content"][1:] + result["content"][0]["content"]
    assert [(block["type"], block["source"]) for block in blocks] == [
        ("image", {"type": "base64", "media_type": "image/jpeg", "data": "Y2F0"}),
        ("image", {"type": "url", "url": "https://example.com/dog"}),
        ("document", {"type": "text", "media_type": "text/plain", "data": "é"}),
        ("document", {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}),
    ]
    assert blocks[2]["title"] == "Notes"


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (image, ["missing.png"], "cannot read the image missing.png"),
        (image, ["drawing.svg"], "one of image/gif"),
        (image, [b"png"], "needs a media_type"),
        (image, [b"", "image/png"], "from 1 to"),
        (image, [None], "not NoneType"),
        (document, ["é".encode("utf-16"), "text/plain"], "not UTF-8"),
    ],
)
def test_what_no_model_could_read_is_refused(make, arguments, message):
    with pytest.raises(InvalidValue, match=message):
        make(*arguments)
