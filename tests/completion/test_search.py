"""`graphmill train` on triples, and every command that takes its run."""

import csv
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import graphmill as gm
from graphmill.prediction.completion.predictor import CompletionPredictor
from graphmill.runtime.run_folder import RunFolder
from graphmill.training.completion.search import Searcher
from tests.browser import browser, check_layout, page  # noqa: F401
from tests.completion.conftest import CUTS, QUICK, by_time, events, kind, saved, world
from tests.serving import serving

TRAIN, VALID, TEST = world()
EVERY = {*TRAIN, *VALID, *TEST}
PARTS = "head", "relation", "tail"


def triple(row):
    return tuple(row[part] for part in PARTS)


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def scored_apart(rows, test, true, entities):
    """Filtered ranks from a file of answers, where what is not listed ties below the rest."""
    lists, by_query = defaultdict(dict), defaultdict(list)
    for row in rows:
        by_query[row["query"]].append((*triple(row), *[row.get("time", "")[:10]] * ("time" in row), row["score"]))
    for own in by_query.values():
        end = 0 if len({row[0] for row in own}) > 1 else 2
        lists[(*own[0][:end], "?", *own[0][end + 1 : -1])] = {row[end]: float(row[-1]) for row in own}
    ranks = []
    for fact in test:
        for end in 0, 2:
            scores = lists[(*fact[:end], "?", *fact[end + 1 :])]
            rivals = [scores.get(one, -np.inf) for one in entities if (*fact[:end], one, *fact[end + 1 :]) not in true]
            own = scores.get(fact[end], -np.inf)
            ranks.append(1 + sum(one > own for one in rivals) + sum(one == own for one in rivals) / 2)
    return np.array(ranks)


def test_the_search_beats_its_baseline_and_has_the_keys_of_one_model(static, tmp_path):
    tried = {line["model"]: line["valid_mrr"] for line in static["tried"]}
    assert list(tried) == ["frequency", "rules", "complex", "transe_l2", "blend"]
    assert static["model"] == "blend" and tried["blend"] == max(tried.values()) == static["valid_mrr"]
    assert static["mrr"] > 0.6 > 0.4 > static["baselines"]["frequency"]["mrr"]
    one = gm.kge.train(Path(static["run"]).with_name("store"), tmp_path / "one", max_steps=1)
    assert one.keys() <= static.keys() and static.evaluate()["mrr"] == static["mrr"]


def test_the_written_answers_give_the_reported_figures(cli, static, tmp_path):
    cli("predict", static["run"], "--split", "test", "--top-k", 200, "--out", tmp_path / "top.csv")
    ranks = scored_apart(rows_of(tmp_path / "top.csv"), TEST, EVERY, {one for row in EVERY for one in row[::2]})
    assert ((1 / ranks).mean(), (ranks <= 10).mean()) == pytest.approx((static["mrr"], static["hits@10"]), abs=1e-9)


def test_with_times_a_file_of_queries_gives_the_reported_figures(cli, timed, tmp_path):
    rows, test = events(), by_time(events())[2]
    asked = {(*row[:end], "?", *row[end + 1 :]) for row in test for end in (0, 2)}
    lines = [";".join([*row[:3], "/".join(row[3].split("-")[::-1])]) for row in sorted(asked)]
    (tmp_path / "q.csv").write_text("\n".join(["Head;Relation;Tail;Date", *lines]))
    flags = "--queries", tmp_path / "q.csv", "--top-k", 200, "--out", tmp_path / "top.csv"
    assert "day or the month first" in cli("predict", timed["run"], *flags).error
    cli("predict", timed["run"], *flags, "--time-format", "%d/%m/%Y")
    ranks = scored_apart(rows_of(tmp_path / "top.csv"), test, {*rows}, {one for row in rows for one in row[:3:2]})
    assert (1 / ranks).mean() == pytest.approx(timed["mrr"], abs=1e-9)
    assert timed["mrr"] > timed["baselines"]["recurrence"]["mrr"] > timed["baselines"]["frequency"]["mrr"]


def test_no_test_triple_reaches_a_rule_a_count_or_a_candidate(static, tmp_path):
    """Another test split, with entities of its own, and other threads."""
    names = sorted({one for row in EVERY for one in row[::2]})
    others = [(names[-at], "knows", names[at]) for at in range(1, 40)]
    gm.set_threads(3)
    store = saved(tmp_path / "store", TRAIN, VALID, [*TEST[:10], *others], typed=True, entity_names=names)
    run = gm.train(store, tmp_path / "run", **QUICK, refit=False)
    assert [line["valid_mrr"] for line in run["tried"]] == [line["valid_mrr"] for line in static["tried"]]
    np.testing.assert_equal(*(RunFolder(Path(one["run"])).read_model() for one in (run, static)))
    assert run["refitted"] == [] != static["refitted"]
    ours, theirs = (CompletionPredictor(Path(one["run"]), as_evaluated=True).completer for one in (run, static))
    queries = ours.facts.queries(np.arange(0, 10 * len(names), 25))
    for model in "frequency", "rules", run["model"]:
        np.testing.assert_array_equal(ours.scores(model, queries), theirs.scores(model, queries))

    store = saved(tmp_path / "other", TRAIN, [("stranger", "knows", names[0])], [(names[5], "knows", "alien")])
    tails = {row["tail"] for row in run.predict(store=store, split="test", top_k=500).to_pylist() if not row["query"]}
    assert len(tails) > 100 and not tails & {"stranger", "alien"}


def test_no_triple_reaches_an_answer_for_its_own_time_or_an_earlier_one(timed, tmp_path):
    rows, people = events(), [f"e{at}" for at in range(40)]
    names = {"entity_names": sorted({*people, *(f"new{at}" for at in range(9))})}
    for cut in "2024-01-20", CUTS[2]:  # The embeddings have learned what follows the first.
        past = [row for row in rows if row[3] < cut]
        future = [(one, "calls", other, cut) for one in people[:9] for other in names["entity_names"]]
        stores = (
            saved(tmp_path / "a", rows, split="none", **names),
            saved(tmp_path / "b", past + future, split="none", **names),
        )
        first, second = (timed.predict(store=one, head=people, relation="calls", at=cut, top_k=60) for one in stores)
        assert first.equals(second) and not any(one.startswith("new") for one in first["tail"].to_pylist())
    early = CompletionPredictor(Path(timed["run"])).model.evaluated
    queries = early.facts.queries(np.arange(20), early.facts.moments[10])
    np.testing.assert_array_equal(early.scores(timed["model"], queries), early.scores("rules", queries))


def test_answers_have_the_relations_types_and_their_names(cli, static, tmp_path):
    head, relation, tail = next(row for row in TEST if row[1] == "citizen of")
    (names := tmp_path / "names.csv").write_text(f"id,label\n{tail},Utopia\ncitizen of,is a citizen of\n")
    query = "predict", static["run"], "--head", head, "--relation", relation, "--names", names
    outcome = cli(*query, "--json")
    assert "known answers are left out: 1" in outcome.stderr
    assert {row["tail"] for row in outcome.json["predictions"]} == {f"land{at}" for at in range(5)} - {tail}
    first, *rest = cli(*query, "--keep-known", "--json").json["predictions"]
    assert (first["tail"], first["tail_name"], first["known"]) == (tail, "Utopia", True)
    assert [row | {"rank": row["rank"] - 1} for row in rest] == outcome.json["predictions"]
    assert f"Utopia ({tail})" in cli(*query, "--keep-known").stdout
    assert {kind(row["tail"]) for row in cli(*query, "--type", "town", "--json").json["predictions"]} == {"town"}
    between = static.predict(head=head, tail="Utopia", keep_known=True, names=names).to_pylist()
    assert [(row["relation"], row["tail"], row["known"]) for row in between] == [(relation, tail, True)]
    assert len(static.predict(head=head, tail=tail, candidates=["knows", "speaks"])) == 2
    assert f"Utopia ({tail})" in cli("kge", *query, "--type", "land").stdout
    names.write_text("id,name\nperson1,Ann\nperson2,Ann\nperson3,Bob\nperson4,person5\n")
    asked = "explain", static["run"], "--names", names, "--json", "--id"
    assert [cli(*asked, one).json["id"] for one in ("Bob", "person5")] == ["person3", "person5"]
    assert "'person1' or 'person2'" in cli(*asked, "Ann").error
    assert "mean 'person3' (Bob)" in cli(*asked, "bob").error

    cli("predict", static["run"], "--top-k", 2, "--out", tmp_path / "all.csv")
    rows = rows_of(tmp_path / "all.csv")
    assert len(rows) == 2 * static["candidates"] and not EVERY & {*map(triple, rows)}
    assert all({row["id"], row["prediction"]} == {row["head"], row["tail"]} for row in rows)


def test_an_explanation_has_real_paths_from_the_head_to_the_tail(cli, static, timed):
    kinds = set()
    for head, relation, tail in TEST[:8]:
        for asked in {"head": head, "tail": tail}, {"head": head}, {"tail": tail}:
            found = static.explain(relation=relation, **asked, top=30)
            assert found["known"] == (len(asked) == 2) == (triple(found["triple"]) in EVERY)
            for line in found["paths"]:
                facts, (start, _, end) = [*map(triple, line["path"])], triple(found["triple"])
                assert {*facts} <= EVERY - {triple(found["triple"])} and 0 < line["confidence"] <= 1
                kinds.add(len(facts) if "(X, Y)" in line["rule"].split("<-")[0] else "constant")
                if "(X, Y)" in line["rule"].split("<-")[0]:
                    places, bound = iter(line["rule"].split("<- ")[1].split("), ")), {"X": start, "Y": end}
                    for fact in facts:
                        name, ends = next(places).rstrip(")").split("(")
                        assert (name, *map(bound.setdefault, ends.split(", "), fact[::2])) == (fact[1], *fact[::2])
    assert kinds == {1, 2, 3, "constant"}
    assert "knows(X, Y) <- knows(Y, X)" in cli("explain", static["run"]).stdout
    assert "confidence" in cli("explain", static["run"], "--id", "person3").stdout
    head, _, tail, day = next(row for row in events()[::-1] if row[1] == "answers")
    paths = timed.explain(head=head, relation="answers", tail=tail, at=day)["paths"]
    assert "answers(X, Y) <- calls(Y, X)" in [line["rule"] for line in paths]
    assert all(
        (*triple(fact), fact["time"]) in events() and fact["time"] < day for one in paths for fact in one["path"]
    )


def test_a_store_of_new_entities(cli, static, tmp_path):
    train, valid, test = world(seed=1, prefix="new-")
    store = saved(tmp_path / "new", [*train, ("new-person1", "admires", "new-person2")], valid, test, typed=True)
    found = cli("eval", static["run"], "--store", store, "--json").json
    assert found["triples"] == len(test) and found["mrr"] > 0.55 > 0.4 > found["baselines"]["frequency"]["mrr"]
    assert len(static.predict(store=store, head="new-person3", relation="admires")) == 10
    assert static.explain("new-person3", store=store)["paths"]
    (names := tmp_path / "names.csv").write_text("id,name\n" + "".join(f"new-town{at},T{at}\n" for at in range(15)))
    with serving(static["run"], store=store, names=names) as client:
        alike = client.ask("similar", ids=["new-town1", "new-person1"], k=3)["results"]
    assert all(match["name"] == match["id"].replace("new-town", "T") for match in alike[0]["matches"])
    assert [{kind(match["id"]) for match in one["matches"]} for one in alike] == [{"town"}, {"person"}]
    other = saved(tmp_path / "other", [("a", "b", "c")], split="none")
    assert "none of the run's relations" in cli("eval", static["run"], "--store", other).error


def test_a_newcomer_among_trained_entities(static, tmp_path):
    """It lives in town1, as persons 1, 16 and so on do. The other store holds out triples that the run has learned."""
    facts = [("person99", "lives in", "town1"), ("person99", "knows", "person16"), ("person99", "knows", "person31")]
    store = saved(tmp_path / "store", [*TRAIN[20:], *facts], VALID, [*TEST, *TRAIN[:20]], typed=True)
    best = static.predict(store=store, head="person99", relation=["citizen of", "speaks"], top_k=1)
    assert best["tail"].to_pylist() == ["land1", "language1"]
    assert "person99" in static.predict(store=store, head="person16", relation="knows", top_k=1)["tail"].to_pylist()
    table = static.predict(store=store, ids=[f"person{at}" for at in [99, *range(90)]], embeddings=True)
    rows = np.array(table["embedding"].to_pylist())
    assert np.argmax(rows[1:] @ rows[0] / np.linalg.norm(rows[1:], axis=1)) % 15 == 1
    assert static.evaluate(store=store)["seen_triples"] == 20


@pytest.mark.parametrize("model", ["complex", "rotate"])
def test_a_run_of_one_embedding_model_is_asked_as_a_search_is(cli, static, tmp_path, model):
    run = gm.train(Path(static["run"]).with_name("store"), tmp_path / "run", model=model, epochs=30, batch_size=128)
    asked = {"head": "person1", "relation": "citizen of"}
    ours = run.predict(**asked)
    theirs = gm.kge.load(run["run"]).predict(**asked, exclude_known=True, candidate_type="land")
    assert ours["tail"].equals(theirs["tail"]) and len(ours) == 4
    np.testing.assert_allclose(ours["score"], theirs["score"], atol=1e-5)
    assert "citizen of(X, Y) <- lives in(X, A), lies in(A, Y)" in [
        line["rule"] for line in run.explain(**asked, tail="land1")["paths"]
    ]
    facts = [("person99", "lives in", "town1"), ("person99", "knows", "person16"), ("person99", "knows", "person31")]
    store = saved(
        tmp_path / "store", [*TRAIN, *facts], VALID, [("person99", "citizen of", "land1"), TRAIN[0]], typed=True
    )
    found = cli("eval", run["run"], "--store", store, "--json").json
    assert (found["triples"], found["seen_triples"], found["tail"]["mrr"]) == (1, 1, 1)
    whole = run.predict(store=store, ids=["person99"], embeddings=True)
    (tmp_path / "run" / "triples.safetensors").unlink()  # as in release 0.1
    assert run.predict(store=store, ids=["person99"], embeddings=True).equals(whole)
    few = saved(tmp_path / "few", facts, split="none")
    assert "only 3 of the run's" in cli("predict", run["run"], "--store", few, "--out", tmp_path / "few.csv").stderr


def test_the_page_draws_the_paths_behind_an_answer(static, page):  # noqa: F811
    with serving(static["run"]) as client:
        query = {"head": "person3", "relation": "speaks"}
        (best,) = client.ask("complete", triples=[query], k=1)["results"][0]["matches"]
        (found,) = client.ask("explain", triples=[query | {"tail": best["id"]}])["explanations"]
        page.goto(client.url)
        for part, text in query.items():
            page.fill(f"[name={part}]", text)
        page.keyboard.press("Escape")
        page.click("#more summary")
        page.select_option("[name=candidate_type]", "language")
        page.click("#send")
        expect(page.locator(".why .asked")).to_have_text(["person3", best["id"]])
        drawn, path = page.locator(".picture span").all_text_contents(), found["paths"][0]["path"]
        assert len(path) > 1 and [text[:-2] for text in drawn[: len(path)]] == [fact["relation"] for fact in path]
        assert {fact[end] for fact in path for end in ("head", "tail")} <= set(drawn)
        expect(page.locator("td[data-name=id]")).to_have_text([re.compile("^language")] * 5)
        check_layout(page, "paths")


def test_the_server_answers_as_the_file_does(static, timed):
    head, relation, tail = TEST[0]
    with serving(static["run"]) as client:
        for route, requests in client.get("/v1/model")["examples"].items():
            assert all(client.ask(route, **request) for request in requests)
        for exclude in False, True:
            asked = [{"relation": relation, "tail": tail}, {"head": head, "tail": tail}]
            for query, result in zip(
                asked, client.ask("complete", triples=asked, exclude_known=exclude)["results"], strict=True
            ):
                wanted, part = static.predict(**query, keep_known=not exclude).to_pylist(), ({*PARTS} - {*query}).pop()
                assert [(one["id"], one["score"], "known" in one) for one in result["matches"]] == [
                    (row[part], row["score"], row["known"]) for row in wanted
                ]
        assert client.ask("predict", ids=[head])["predictions"][0]["prediction"] == static.explain(head)["prediction"]
        assert "without times" in client.refusal("complete", triples=asked, at="2024-01-01")
    with serving(timed["run"]) as client:
        (result,) = client.ask("complete", triples=[{"head": "e1", "relation": "calls"}], at="2024-02-01")["results"]
        wanted = timed.predict(head="e1", relation="calls", at="2024-02-01")
        assert [one["score"] for one in result["matches"]] == wanted["score"].to_pylist()
        assert "not a time" in client.refusal("complete", triples=[], at="soon")


def test_info_report_and_the_embeddings_commands(cli, static, tmp_path):
    run = shutil.copytree(static["run"], tmp_path / "run")
    assert "path rules" in cli("info", run, "--verify").stdout
    (reported,) = cli("report", run, "--out", tmp_path / "page.html", "--json").json["runs"]
    assert reported["errors"]["examples"] == len(TEST) and "knows(Y, X)" in (tmp_path / "page.html").read_text()
    tested = cli("kge", "eval", run, "--json").json
    assert tested["mrr"] == gm.kge.load(run).evaluate()["mrr"] < 0.9 and tested["triples"] == len(TEST)
    assert "has learned all" in cli("kge", "eval", run / "trials" / f"{static['refitted'][0]}-refit").error
    assert len(cli("kge", "export", run, "--out", tmp_path / "export", "--json").json["files"]) > 3
    (path := run / "trials" / "complex" / "model.safetensors").write_bytes(path.read_bytes()[:-4] + b"oops")
    assert "model.safetensors" in cli("info", run, "--verify").error


def test_a_resume_and_a_replacement(cli, static, tmp_path, monkeypatch):
    store, run = Path(static["run"]).with_name("store"), tmp_path / "run"
    first = cli("train", store, "--out", run, "--budget", "1s", "--model", "rotate", "--json").json
    assert [line["model"] for line in first["tried"]] == ["frequency", "rotate"]
    assert "already there" in cli("train", store, "--out", run).error
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Searcher, "_fit_blend", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        gm.train(store, run, **QUICK, force=True)
    assert cli("eval", run, "--json").json["mrr"] == first["mrr"]
    assert "another --budget" in cli("train", store, "--out", run, "--resume", "--budget", "1h").error
    monkeypatch.setattr(Searcher, "_fit_rules", None)
    assert cli("train", store, "--out", run, "--resume", "--json").json["mrr"] == static["mrr"]
    assert gm.predict(run, ids=["person1"]).equals(static.predict(ids=["person1"]))


@pytest.mark.parametrize(
    "rows", [TRAIN[:1], TRAIN[:2], TRAIN[:200], events()[:60], [(*row, "2024-01-01") for row in TRAIN[:30]]]
)
def test_stores_with_no_split_and_few_triples(cli, tmp_path, rows):
    store = saved(tmp_path / "store", rows, split="none")
    outcome = cli("train", store, "--out", tmp_path / "run", "--budget", "1s", *["--model", "rules"] * (len(rows) > 60))
    assert "There are no test triples" in outcome.stdout and "no test triples" in cli("eval", tmp_path / "run").error
    listed = gm.predict(tmp_path / "run", head=rows[0][0], relation=rows[0][1], keep_known=True, top_k=99).to_pylist()
    assert rows[0][:3] in [triple(row) for row in listed if row["known"]]


def test_mistakes(cli, static, tmp_path):
    run, store = static["run"], Path(static["run"]).with_name("store")
    for words, cause in (
        (["train", store, "--out", tmp_path / "r", "--model", "trees"], "no model of triples"),
        (["train", store, "--out", tmp_path / "r", "--split", "random"], "does not apply to triples"),
        (["predict", run], "give two of"),
        (["predict", run, "--head", "person1"], "give two of"),
        (["predict", run, "--head", "persn1", "--relation", "knows"], "Did you mean"),
        (["predict", run, "--head", "person1", "--relation", "knows", "--at", "2024-01-01"], "without times"),
        (["explain", run, "--id", "person1", "--relation", "knows"], "give --id, or"),
    ):
        assert cause in cli(*words).error
    assert not (tmp_path / "r").exists()
