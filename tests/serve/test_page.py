"""The query page in a real browser, at a desktop's and a phone's width."""

import csv
import json

import numpy as np
import pytest
from playwright.sync_api import expect

import graphmill as gm
from graphmill.support.spreadsheets import Escaper
from tests.browser import check_layout
from tests.serve.conftest import MORE_ODD_IDS, ODD_IDS
from tests.serving import listed, serving
from tests.streams import KGE, configure, day, put_days


def ask(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", "\n".join(value) if isinstance(value, list) else value)
    page.click("#send")


def column(page, name):
    return page.locator(f"#answer td[data-name={name}]:not(.why td)")


def downloaded(page):
    with page.expect_download() as started:
        page.click("text=Download CSV")
    with started.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def typed(shop):
    with serving(shop.run("typed", epochs=2, hidden=8)["run"]) as client:
        yield client


def test_ids_stay_whole_and_text_stays_text_on_the_page_and_in_its_file(screen, nodes):
    screen.goto(nodes.url)
    expect(column(screen, "id")).to_have_text(["007"])
    assert not screen.locator("#token").is_visible()
    ask(screen, ids=(ids := [*ODD_IDS, *MORE_ODD_IDS, *(f"n{number}" for number in range(5, 20))]))
    expect(column(screen, "id")).to_have_text(ids)
    wanted = nodes.ask("predict", ids=ids)["predictions"]
    expect(column(screen, "prediction")).to_have_text(classes := [row["prediction"] for row in wanted])
    assert "<b>bee</b>" in classes and not screen.locator("img, b").count()
    rows = downloaded(screen)
    assert [row["id"] for row in rows] == [*map(Escaper().cell, ids)] != ids
    assert [float(row["score"]) for row in rows] == [row["score"] for row in wanted]
    screen.click("#json summary")
    screen.fill("#body", f'{{"ids": [{ODD_IDS[2]}]}}')  # as a number, which a double would round
    ask(screen)
    expect(column(screen, "id")).to_have_text([ODD_IDS[2]])
    ask(screen, ids="<img src=y>")
    expect(screen.locator("#answer .error")).to_contain_text("no node has the id '<img src=y>'")
    ask(screen, ids="n7, n8")
    screen.click("text=Take it as 2 ids")
    expect(column(screen, "id")).to_have_text(["n7", "n8"])
    assert all(url.startswith((nodes.url, "blob:")) for url in screen.requested)


def test_an_answer_is_explained_with_a_picture_of_its_neighbours(screen, nodes, node_run):
    screen.goto(nodes.url)
    ask(screen, ids=["n7", "n8"])
    expect(screen.locator(".why h3")).to_contain_text("n7: ")
    screen.click("text=Why? >> nth=1")
    rows = gm.explain(node_run, "n8")["rows"][:8]
    picture = screen.locator(".why:has(h3:text('n8: ')) .picture")
    expect(picture.locator(".node")).to_have_text([*(f"node {row['id']}" for row in rows), "n8"])
    lines = picture.locator("line").evaluate_all("all => all.map(one => one.getAttribute('class'))")
    assert len(rows) > 1 and lines == ["above" if row["effect"] > 0 else "below" for row in rows]
    check_layout(screen, "nodes")


def test_nothing_is_cut_without_a_word(screen, nodes):
    screen.goto(nodes.url)
    ask(screen, ids=(ids := [f"n{number}" for number in range(5, 255)]))
    expect(screen.locator("#answer")).to_contain_text("The first 200 of 250 rows.")
    assert len(downloaded(screen)) == 250
    screen.click("text=Show all")
    expect(column(screen, "id")).to_have_text(ids)
    screen.click("nav >> text=Similar")
    ask(screen, ids=ids[:25], k="2")
    expect(screen.locator("#answer")).to_contain_text("The first 20 of 25 lists.")
    rows, wanted = downloaded(screen), nodes.ask("similar", ids=ids[:25], k=2)["results"]
    assert [(row["id"], row["match"]) for row in rows] == [(one["id"], id) for one in wanted for id in listed(one)[0]]
    screen.click("text=Show all")
    expect(screen.locator("#answer h3")).to_have_text(ids[:25])


def test_large_numbers_are_written_out_and_ids_and_years_are_left_alone(screen, nodes):
    row = {"id": 1234567, "prediction": 159612.3, "year": 2024, "count": 159600, "share": 0.00012341, "a": 1, "b": 2}
    screen.route("**/v1/predict", lambda route: route.fulfill(json={"version": 1, "predictions": [row]}))
    screen.goto(nodes.url)
    shown = ["1234567", "159,612", "2024", "159,600", "0.0001234", "1", "2"]
    expect(screen.locator("#answer td[data-name]:not(.why td)")).to_have_text(shown)
    check_layout(screen, "wide")


def test_a_tab_keeps_its_input_and_options_and_types_are_fields(screen, typed):
    screen.goto(typed.url)
    users = [str(one["id"]) for one in typed.ask("suggest", type="user", k=3)["suggestions"]][1:]
    ask(screen, ids=users)
    screen.click("nav >> text=Similar")  # It has no input of its own yet, and takes those ids.
    expect(screen.locator("#answer h3")).to_have_text(users)
    screen.select_option("[name=type]", "item")
    item = typed.ask("suggest", type="item", k=1)["suggestions"][0]["id"]
    expect(screen.locator("[name=ids]")).to_have_value(str(item))
    screen.click("#more summary")
    screen.select_option("[name=similarity]", "l2")
    screen.check("[name=skip_unknown]")
    ask(screen, k="3", ids=[str(item), "nobody"])
    best, _ = listed(typed.ask("similar", ids=[item], type="item", similarity="l2", k=3)["results"][0])
    expect(column(screen, "id")).to_have_text([*map(str, best)])
    expect(screen.locator("#answer")).to_contain_text("Not known: nobody")
    check_layout(screen, "options")
    screen.click("nav >> text=Predict")
    expect(screen.locator("[name=ids]")).to_have_value("\n".join(users))
    expect(column(screen, "id")).to_have_text(users)
    screen.click("text=A new node")
    expect(column(screen, "id")).to_have_text(["new"])
    ask(screen, age="71")
    body = json.loads(screen.input_value("#body"))
    assert body["nodes"][0]["features"]["age"] == "71"
    score = typed.ask("predict", **body)["predictions"][0]["score"]
    expect(column(screen, "score")).to_have_text([f"{score:.4g}"])
    check_layout(screen, "new-node")
    screen.click("nav >> text=Similar")
    assert [screen.input_value(f"[name={name}]") for name in ("type", "k", "similarity")] == ["item", "3", "l2"]
    screen.click("nav >> text=Embed")
    expect(screen.locator(".strip").first.locator("rect")).to_have_count(8)
    assert np.allclose([float(downloaded(screen)[0][f"dim_{at}"]) for at in (0, 7)], typed.vectors(ids=users)[0][::7])


def test_a_knowledge_graph_takes_spaces_and_suggests_ids_names_and_relations(screen, triple_run, tmp_path):
    (names := tmp_path / "names.csv").write_text("id,name\nTown::1,Århus\nTown::2,Bergen\n")
    with serving(triple_run, names=names) as client:
        screen.goto(client.url)
        best, _ = listed(
            client.ask("complete", triples=[{"relation": "lives in", "tail": "Town::1"}], k=3)["results"][0]
        )
        screen.locator("[name=relation]").clear()
        screen.locator("[name=relation]").press_sequentially("LIV")
        expect(screen.locator("li[role=option]")).to_have_text(["lives in"])
        screen.keyboard.press("ArrowDown")
        screen.keyboard.press("Enter")
        screen.fill("[name=tail]", "arh")
        expect(screen.locator("li[role=option]")).to_have_text(["Århus (Town::1)"])
        check_layout(screen)
        screen.locator("li[role=option]").click()
        ask(screen, head="", k="3")
        expect(column(screen, "id")).to_have_text(best)
        expect(screen.locator(".why .asked")).to_have_text([best[0], "Århus (Town::1)"])
        check_layout(screen, "triples")
        assert [row["head"] for row in downloaded(screen)] == best
        ask(screen, tail="town::1 ")
        expect(screen.locator("#answer .error")).to_contain_text("Did you mean 'Town::1' (Århus)?")
        screen.click("text=Use Århus (Town::1)")
        expect(column(screen, "id")).to_have_text(best)
        ask(screen, tail=" Town::1 ", k="2")
        expect(column(screen, "id")).to_have_text(best[:2])


def test_the_header_follows_a_swap_and_the_input_stays(screen, tmp_path):
    put_days(tmp_path, 2)
    for name, model in ("monday", "distmult"), ("tuesday", "complex"):
        gm.stream.run(configure(tmp_path, executor=[KGE | {"model": model}], out=name), until=day(name == "tuesday"))
    (link := tmp_path / "current").symlink_to("monday")
    with serving(link) as client:
        screen.goto(client.url)
        expect(screen.locator("header")).to_contain_text("mondaydistmult embeddings")
        ask(screen, head="e17")
        expect(screen.locator("#answer h3").first).to_contain_text("e17")
        (tmp_path / "next").symlink_to("tuesday")
        (tmp_path / "next").replace(link)
        expect(screen.locator("header")).to_contain_text("tuesdaycomplex embeddings")
        expect(screen.locator("#stale")).to_be_visible()
        assert screen.title() == "tuesday - graphmill" and screen.input_value("[name=head]") == "e17"
        ask(screen)
        expect(screen.locator(".why h3")).to_contain_text("e17")
        assert not screen.locator("#stale").is_visible()


def test_a_token_is_asked_for_only_until_it_is_right(screen, triple_run):
    with serving(triple_run, token=(token := "a-token-of-24-characters")) as client:
        screen.goto(client.url)
        screen.fill("#token", "wrong")
        screen.click("text=Connect")
        expect(screen.locator("#notice")).to_contain_text("not this server's token")
        check_layout(screen)
        screen.fill("#token", token)
        screen.click("text=Connect")
        expect(column(screen, "id")).to_have_count(10)
        assert not screen.locator("#token").is_visible() and token not in screen.locator("#curl").text_content()
