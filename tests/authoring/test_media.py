from base64 import b64decode

import pytest

from salvor_core import Agent, InvalidValue, Runtime, document, image, tool
from salvor_core.testing import ScriptedModel, calls

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"


async def test_paths_bytes_and_urls_reach_the_model_as_blocks(tmp_path):
    (tmp_path / "cat.JPG").write_bytes(JPEG)
    (tmp_path / "notes.md").write_bytes("é".encode("utf-8-sig"))
    scan = tool(effect="read", name="scan")(lambda: document(b"%PDF-1", "application/pdf"))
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
        ("image", {"type": "base64", "media_type": "image/jpeg", "data": "/9j/"}),
        ("image", {"type": "url", "url": "https://example.com/dog"}),
        ("document", {"type": "text", "media_type": "text/plain", "data": "é"}),
        ("document", {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}),
    ]
    assert blocks[2]["title"] == "Notes"


@pytest.mark.parametrize(
    ("make", "name", "data", "media_type"),
    [
        (image, "photo.png", JPEG, "image/jpeg"),
        (image, "photo.jpg", PNG, "image/png"),
        (image, "photo.jpg", b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (image, "download", b"GIF89a", "image/gif"),
        (document, "scan.txt", b"%PDF-1.7\n", "application/pdf"),
        (document, "scan", b"junk\n%PDF-1.4\n\xe2\xe3", "application/pdf"),
        (document, "notes.pdf", b"A PDF starts with %PDF-.", "text/plain"),
        (document, "data.json", b"{}", "text/plain"),
    ],
)
def test_the_bytes_give_the_type(tmp_path, make, name, data, media_type):
    (tmp_path / name).write_bytes(data)
    source = make(tmp_path / name)["source"]
    assert source == make(data)["source"] == make(data, "image/png")["source"]
    assert source["media_type"] == media_type
    assert (
        source["data"].encode() if source["type"] == "text" else b64decode(source["data"])
    ) == data


def test_a_declared_type_stands_for_bytes_that_show_none():
    assert image(b"stand-in", "image/png")["source"]["media_type"] == "image/png"
    assert document(b"stand-in", "application/pdf")["source"]["media_type"] == "application/pdf"


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (image, ["missing.png"], "cannot read the image missing.png"),
        (image, [b"<svg/>"], "not a GIF, JPEG, PNG or WebP"),
        (image, [b"RIFF....WAVE", "audio/wav"], "said to be audio/wav, but is not"),
        (document, [PNG], "not UTF-8 text or a PDF"),
        (document, ["a".encode("utf-16-le")], "not UTF-8"),
        (image, [b"", "image/png"], "from 1 to"),
        (image, [None], "not NoneType"),
        (document, ["é".encode("utf-16"), "text/plain"], "not UTF-8"),
    ],
)
def test_what_no_model_could_read_is_refused(make, arguments, message):
    with pytest.raises(InvalidValue, match=message):
        make(*arguments)
