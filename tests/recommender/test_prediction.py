"""Lists for known users and new ones, from files and from the server."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from playwright.sync_api import expect

import graphmill as gm
from tests.browser import browser, check_layout, page  # noqa: F401
from tests.recommender.conftest import ITEMS, USERS, purchases, shop_store
from tests.serving import listed, serving
from tests.shop import read_rows, write_rows

NO_HISTORY = "popular now (no history)"


def numbers(table):
    return [int(item[1:]) for item in table["prediction"].to_pylist()]


def test_lists_know_the_latest_links_leave_out_known_ones_and_do_not_depend_on_the_batch(run):
    rows, table = purchases(), run.predict()
    assert table.column_names == ["id", "rank", "prediction", "score", "reason"] and table.num_rows == 10 * USERS
    listed, bought = table.to_pylist(), {row[:2] for row in rows}
    assert bought.isdisjoint((row["id"], row["prediction"]) for row in listed)
    last = {user: int(item[1:]) for user, item, _ in rows}
    steps = [(int(row["prediction"][1:]) - last[row["id"]]) % ITEMS for row in listed if row["rank"] == 1]
    assert sum(step in (1, 2, 3) for step in steps) > 0.7 * USERS
    named = [(row["id"], row["reason"].split()[-1]) for row in listed if row["reason"].startswith(("often", "comes"))]
    assert len(named) > len(listed) / 2 and bought.issuperset(named)
    assert run.predict(ids=["u7"]).to_pylist() == [row for row in listed if row["id"] == "u7"]
    whole = run.predict(ids=["u7"], top_k=10 * ITEMS)
    assert len({*numbers(whole)}) == whole.num_rows == ITEMS - 8
    assert whole["score"].to_pylist() == sorted(whole["score"].to_pylist(), reverse=True)
    assert run.predict(ids=["u7"], top_k=ITEMS, keep_known=True).num_rows == ITEMS


def test_a_new_user_needs_no_training_and_one_without_links_gets_what_is_popular(run, cli, tmp_path):
    links = [
        ("ann", "i50", "2024-05-02"),
        ("ann", "i10", "2024-05-01"),
        ("ann", "gone", "2024-05-03"),
        ("u3", "i90", "2024-05-01"),
    ]
    write_rows(tmp_path / "links.csv", ["user", "item", "date"], links)
    write_rows(tmp_path / "ids.csv", ["id"], [["bob"], ["ann"], ["u3"]])
    files = "--links", tmp_path / "links.csv", "--ids", tmp_path / "ids.csv", "--out", tmp_path / "top.csv"
    assert "1 of the 4 new links are passed over" in cli("predict", run["run"], "-k", 2, *files).stderr
    bob, _, ann, _, known, _ = read_rows(tmp_path / "top.csv")
    assert (bob["id"], bob["reason"]) == ("bob", NO_HISTORY)
    assert ann["prediction"] in ("i51", "i52", "i53") and ann["reason"].endswith("i50")
    assert 90 < int(known["prediction"][1:]) < 95
    pairs = run.predict(links=[("ann", "i10"), ("ann", "i50")], top_k=1)
    assert pairs["prediction"].to_pylist() == [ann["prediction"]]
    assert pairs == run.predict(links=pa.table({"user": ["ann"] * 2, "item": ["i10", "i50"]}), top_k=1)
    write_rows(tmp_path / "links.csv", ["user", "item"], [("ann", "i1"), ("", "i2")])
    assert "line 3" in cli("predict", run["run"], *files, "--force").error


def test_files_of_new_users_as_people_save_them(run, cli, tmp_path):
    def asked(flag, text, **more):
        (tmp_path / "some.csv").write_text(text)
        return run.predict(**{flag: tmp_path / "some.csv"}, top_k=1, **more)

    for text in "customer\nann\nbob\n", "user_id,\nann,\nbob,\n":
        assert asked("ids", text)["id"].to_pylist() == ["ann", "bob"]
    with pytest.raises(gm.InputError, match="'ann' may be a header or a new id"):
        asked("ids", "ann\nu1\nu2\n")
    assert run.predict(ids=pa.table({"user_id": ["u1"]})) == run.predict(ids=["u1"])
    clean = run.predict(links=iter([("ann", "i10"), ("ann", "i50")]), top_k=1)
    for text in "customer,product,clicked_at\nann,i50,9\nann,i10,2\n", "ann,i50,9\nann,i10,2\n", "ann;i10\nann;i50\n":
        assert asked("links", text) == clean
    assert asked("links", "user,item,time\nann,i10,5\nann,i50,9999\n", at=5000)["reason"][0].as_py().endswith("i10")


def test_a_new_item_is_known_by_its_features(run, tmp_path):
    store = shop_store(tmp_path, purchases(), more_items=[("near", "shelf 2", 1, 50.99), ("far", "shelf 7", 1, 150.99)])
    for item, order in ("i45", ["near", "far"]), ("i145", ["far", "near"]):
        table = run.predict(store=store, links=[("ann", item)], candidates=["near", "far"])
        assert table["prediction"].to_pylist() == order


def test_conditions_candidates_and_names(run, cli, tmp_path):
    found = numbers(
        run.predict(where=["Shelf = shelf 1,shelf 2", "stock>0", "price != 41.99"], ids=["nobody"], top_k=99)
    )
    assert sorted(found) == [item for item in range(20, 60) if item % 3 and item != 41]
    assert {*numbers(run.predict(where="price<=3.99", candidates=["i3", "i4"]))} == {3}
    for condition, cause in [
        ("colour=red", "no column 'colour'"),
        ("shelf=shelf 9", "no row has the value"),
        ("shelf>1", "have no order"),
        ("stock=1; drop table items", "is none"),
        ("stock", "is no condition"),
        ("stock>5", "no item meets"),
    ]:
        assert cause in cli("predict", run["run"], "--where", condition, "--out", tmp_path / "top.csv").error

    best = run.predict(ids=["u1"], top_k=3).to_pylist()
    pairs = write_rows(tmp_path / "pairs.csv", ["user", "item"], [("u1", row["prediction"]) for row in best[::-1]])
    assert run.predict(candidates=pairs).to_pylist() == [
        pytest.approx({k: v for k, v in row.items() if k != "reason"}) for row in best
    ]
    names = write_rows(tmp_path / "names.csv", ["item_id", "title"], [(f"i{at}", f"Book {at}") for at in range(ITEMS)])
    (row,) = run.predict(links=[("ann", "i50")], top_k=1, names=names).to_pylist()
    assert row["prediction_name"] == f"Book {row['prediction'][1:]}" and row["reason"].endswith("Book 50")
    names.write_text(names.read_text().replace("Book", "Bücher"), "latin-1")
    assert "Bücher" in cli("explain", run["run"], "--id", "u1", "--names", names, "--encoding", "latin-1").stdout


def test_explanations_name_the_signals_that_were_planted(run, cli):
    overall, one = run.explain(), run.explain("u5", top=3)
    assert "links > follows" in [line["column"] for line in overall["columns"][:3]]
    assert one["recommendations"] == run.predict(ids=["u5"], top_k=3).drop_columns("id").to_pylist()
    assert one["columns"][0]["effect"] > 0
    assert one["reason"] in cli("explain", run["run"], "--id", "u5").stdout


def test_the_server_answers_as_predict_does(run):
    def same(result, table):
        assert listed(result) == (table["prediction"].to_pylist(), pytest.approx(table["score"].to_pylist()))
        assert [match["reason"] for match in result["matches"]] == table["reason"].to_pylist()

    with serving(run["run"]) as client, ThreadPoolExecutor(4) as pool:
        ids = ["u1", "u2", "nobody", "u3"]
        for one, answer in zip(ids, pool.map(lambda one: client.ask("links", ids=[one]), ids), strict=True):
            same(answer["results"][0], run.predict(ids=[one]))
            assert answer.get("unknown", []) == [one] * (one == "nobody")
        new, cold = client.ask("links", nodes=[{"neighbors": ["i10", "i50"]}, {}], where=["stock>0"], k=4)["results"]
        same(new, run.predict(links=[("ann", "i10"), ("ann", "i50")], where="stock>0", top_k=4))
        assert {match["reason"] for match in cold["matches"]} == {NO_HISTORY}
        assert client.ask("links", ids=["nobody"], skip_unknown=True)["results"] == []
        assert client.ask("links", ids=["u1"], candidates=[])["results"][0]["matches"] == []
        (best,) = client.ask("predict", ids=["u1"])["predictions"]
        (pair,) = client.ask("predict", edges=[{"source": "u1", "target": best["prediction"]}])["predictions"]
        assert pair["score"] == pytest.approx(best["score"])
        assert "no column" in client.refusal("links", ids=["u1"], where=["colour=red"])
        assert "by its links alone" in client.refusal("links", nodes=[{"features": [1.0]}])
        assert "no item has" in client.refusal("links", 404, nodes=[{"neighbors": ["gone"]}])
        for route, examples in client.get("/v1/model")["examples"].items():
            assert all(client.ask(route, **example) for example in examples)


def test_the_page_explains_each_recommendation_by_the_purchases_behind_it(run, page, tmp_path):  # noqa: F811
    write_rows(tmp_path / "names.csv", ["item_id", "name"], [(f"i{at}", f"Lamp no. {at}") for at in range(ITEMS)])
    bought = {item for user, item, _ in purchases() if user == "u0"}
    with serving(run["run"], names=tmp_path / "names.csv") as client:
        matches = client.ask("links", ids=[" u0 "])["results"][0]["matches"]
        (best,) = client.ask("explain", ids=["u0"])["explanations"]
        pairs = [{"source": "u0", "target": one["id"]} for one in matches[:2]]
        first, second = client.ask("explain", edges=pairs)["explanations"]
        assert first["features"] == best["features"] != second["features"]
        assert second["score"] == pytest.approx(matches[1]["score"], abs=1e-4)
        through = [one for one in second["through"] if one["table"] == "item"]
        assert through and {one["id"] for one in through} <= bought
        page.goto(client.url)
        expect(page.locator(".why .asked")).to_have_count(2)
        page.click("text=Why? >> nth=0")
        page.click("text=Why? >> nth=1")
        expect(page.locator(".why .asked")).to_have_text(["u0", "{name} ({id})".format(**matches[1])])
        expect(page.locator(".why .picture")).to_contain_text(through[0]["name"])
        check_layout(page, "recommender")
        page.click("text=A new node")
        page.fill("[name=neighbors]", "lamp no. 15")
        page.click("role=option[name='Lamp no. 15 (i15)']")
        expect(page.locator("[name=neighbors]")).to_have_value("i15")
