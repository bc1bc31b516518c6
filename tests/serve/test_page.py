"""The query page in a real browser."""

from playwright.sync_api import expect

from tests.browser import overflows
from tests.serve.conftest import ODD_IDS
from tests.serving import listed, serving

expect.set_options(timeout=60_000)


def test_queries_by_id_and_for_a_new_node_and_text_stays_text(page, nodes):
    page.goto(nodes.url)
    expect(page.locator("#answer td").first).to_have_text("007")
    ids = [*ODD_IDS, *(f"n{number}" for number in range(5, 20))]
    page.fill("input[name=ids]", ", ".join(ids))
    page.click("#send")
    expect(page.locator("#answer td:first-child")).to_have_text(ids)
    classes = [row["prediction"] for row in nodes.ask("predict", ids=ids)["predictions"]]
    expect(page.locator("#answer td:nth-child(2)")).to_have_text(classes)
    assert "<b>bee</b>" in classes and not page.locator("img, b").count() and not overflows(page, 380)
    page.fill("#body", f'{{"ids": [{ODD_IDS[2]}]}}')  # as a number, which a double would round
    page.click("#send")
    expect(page.locator("#answer td:first-child")).to_have_text([ODD_IDS[2]])
    page.fill("input[name=ids]", "<img src=y>")
    page.click("#send")
    expect(page.locator("#answer .error")).to_contain_text("no node has the id '<img src=y>'")
    page.click("text=a new node")
    expect(page.locator("#answer td").first).to_have_text("new")
    page.click("nav >> text=Embed")
    expect(page.locator(".strip span")).to_have_count(16)
    assert all(url.startswith(nodes.url) for url in page.requested)


def test_a_token_is_asked_for_and_a_triple_completed(page, triple_run, triples):
    token, triple = "a-token-of-24-characters", {"relation": "lives in", "tail": "Town::1"}
    with serving(triple_run, token=token) as client:
        page.goto(client.url)
        page.fill("#token", "wrong")
        page.click("text=Connect")
        expect(page.locator("#notice")).to_contain_text("not this server's token")
        page.fill("#token", token)
        page.click("text=Connect")
        for name, value in ({"head": "", "k": "3"} | triple).items():
            page.fill(f"input[name={name}]", value)
        page.click("#send")
        best, _ = listed(triples.ask("complete", triples=[triple], k=3)["results"][0])
        expect(page.locator("#answer td:nth-child(2)")).to_have_text(best)
        assert token not in page.locator("#curl").text_content()
