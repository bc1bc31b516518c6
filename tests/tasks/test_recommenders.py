"""LightGCN, SASRec, the pair decoder, and nodes that are new."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphmill as gm
from graphmill.cli.main import main
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.ranking import sweep as sweeping
from graphmill.ranking.dot_product import DotProduct
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.reranking import Reranked
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.edge_lists import EdgePairs
from tests.serving import listed, serving

SMALL = {"task": "link", "hidden": 16, "epochs": 12}
RUNS = {
    "lightgcn": ("two-sided", {"model": "lightgcn"}),
    "directed lightgcn": ("follows", {"model": "lightgcn"}),
    "typed lightgcn": ("typed", {"model": "lightgcn", "edge_type": "follows"}),
    "typed sasrec": ("typed", {"model": "sasrec", "edge_type": "buys", "epochs": 1}),
    "sasrec": ("timed", {"model": "sasrec", "fanout": [6, 6]}),
    "pair": ("timed", {"model": "lightgcn", "decoder": "pair", "split": "last"}),
}


def run_of(shop, name):
    return shop.run(RUNS[name][0], **SMALL | RUNS[name][1])


def imported(folder, rows, *flags, header="user,item,when"):
    folder.mkdir(exist_ok=True)
    (folder / "links.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    assert main(["import", str(folder / "store"), "--edges", str(folder / "links.csv"), *map(str, flags)]) == 0
    return folder / "store"


def chains(users=150, items=40):
    """Each user takes 5 items in a row, so only their order tells the next."""
    return [(user, 1000 + (user + step) % items, step) for user in range(users) for step in range(5)]


def test_lightgcn_is_its_formula(shop):
    predictor = RunPredictor.open(run_of(shop, "lightgcn")["run"])
    pairs, rows = predictor.links.train, {kind: one.rows for kind, one in predictor.encoder.learned.items()}
    x, users = torch.cat([rows[predictor.node_type], rows[predictor.target_type]]), len(rows[predictor.node_type])
    a = np.zeros((len(x), len(x)), np.float32)
    np.add.at(a, (pairs.sources, users + pairs.targets), 1)
    degrees = (a + a.T).sum(0).clip(1)
    a = torch.from_numpy((a + a.T) / np.sqrt(np.outer(degrees, degrees)))
    expected = F.normalize(x + a @ x + a @ a @ x) / predictor.settings.temperature**0.5
    found = np.vstack([predictor.outputs().embeddings[kind] for kind in (predictor.node_type, predictor.target_type)])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sasrec_is_a_transformer_over_the_latest_links(shop):
    predictor = RunPredictor.open(run_of(shop, "sasrec")["run"])
    pairs, rows = predictor.links.train, predictor.encoder.learned[predictor.target_type].rows
    body, embeddings = (
        predictor.encoder.module.body.requires_grad_(False),
        predictor.outputs().embeddings[predictor.node_type],
    )
    for user in range(20):
        own = pairs.take(np.flatnonzero(pairs.sources == user))
        if len(set(own.times)) < len(own):
            continue
        x = 4 * F.normalize(torch.cat([body.start, rows[own.targets[own.times.argsort()]]])[-6:])
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        for block in body.blocks:
            z, bias = (
                F.layer_norm(x, [16], block.gains[0]),
                block.by_distance[distance].where(distance >= 0, -torch.inf),
            )
            x = x + (z @ block.query @ z.T / 16 + bias).softmax(1) @ z @ block.output
            hidden = (F.layer_norm(x, [16], block.gains[1]) @ block.hidden + block.biases[0]).relu()
            x = x + hidden @ block.back + block.biases[1]
        np.testing.assert_allclose(
            embeddings[user], F.normalize(x)[-1] / predictor.settings.temperature**0.5, atol=1e-4
        )


@pytest.mark.parametrize("name", ["lightgcn", "sasrec", "pair"])
def test_it_learns_tastes_and_beats_the_most_popular(shop, name):
    results = run_of(shop, name)
    assert results["test_auc"] > 0.7 and results["test_accuracy"] > 0.6
    assert results["test_recall@10"] > 1.2 * results["baselines"]["most_popular"]["recall@10"]


@pytest.mark.parametrize("two_sided", [True, False])
def test_sasrec_learns_what_follows_what_and_serves_a_new_user(tmp_path, two_sided):
    store = imported(tmp_path, chains(), "--time", "when", "--two-sided" if two_sided else "--one-sided")
    settings = {"model": "sasrec", "split": "last", "hidden": 32, "batch_size": 32, "epochs": 12, "patience": 0}
    results = gm.train(store, tmp_path / "run", **settings)
    assert results["valid_hits@1"] > 0.9
    assert gm.predict(tmp_path / "run", ids=[3], top_k=1)["prediction"].to_pylist() == [1008]
    with serving(tmp_path / "run") as client:
        known = client.ask("links", ids=[3], k=3)["results"][0]
        new = client.ask("links", nodes=[{"neighbors": list(range(1003, 1008))}, {}], k=3)["results"]
    assert listed(new[0])[0] == listed(known)[0] and len(listed(new[1])[0]) == 3
    assert listed(new[0])[1] == pytest.approx(listed(known)[1], abs=1e-4)


@pytest.mark.parametrize("settings", [{"model": "sasrec"}, {"model": "lightgcn", "decoder": "pair"}])
def test_held_out_links_change_no_weight(tmp_path, settings):
    other = [(user, 1000 + (item + 7) % 40 if step > 2 else item, step) for user, item, step in chains()]
    weights = []
    for name, rows in {"a": chains(), "b": other}.items():
        store = imported(tmp_path / name, rows, "--two-sided", "--time", "when")
        gm.train(store, tmp_path / name / "run", **SMALL | {"epochs": 2}, **settings, split="last", evaluate=False)
        weights.append(RunFolder(tmp_path / name / "run").read_model())
    np.testing.assert_equal(*weights)


@pytest.mark.parametrize("name", ["lightgcn", "sasrec", "pair"])
def test_a_resumed_run_ends_as_an_unbroken_one(shop, tmp_path, name):
    store, settings = RUNS[name]
    gm.train(shop[store], tmp_path, **SMALL | {"epochs": 2}, **settings)
    gm.train(shop[store], tmp_path, resume=True, epochs=SMALL["epochs"])
    np.testing.assert_equal(*(RunFolder(Path(run)).read_model() for run in (tmp_path, run_of(shop, name)["run"])))


@pytest.mark.parametrize("name", RUNS)
def test_eval_explain_report_and_the_server_agree_with_training_and_predict(shop, cli, tmp_path, name):
    results = run_of(shop, name)
    run, best = results["run"], gm.predict(results["run"], ids=[4], top_k=3).to_pydict()
    assert gm.evaluate(run)["test_mrr"] == pytest.approx(results["test_mrr"])
    assert gm.explain(run, id=4)["prediction"] == best["prediction"][0]
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    with serving(run) as client:
        ids, scores = listed(client.ask("links", ids=[4], k=3)["results"][0])
        (pair,) = client.ask("predict", edges=[{"source": 4, "target": ids[0]}])["predictions"]
        assert ids == best["prediction"] and [*scores, pair["score"]] == pytest.approx(
            [*best["score"], scores[0]], abs=1e-4
        )
        if name == "pair":
            assert "cannot answer for new nodes" in client.refusal("links", nodes=[{}])


def test_lightgcn_serves_a_new_user_as_one_with_the_mean_row(shop):
    run = run_of(shop, "lightgcn")["run"]
    predictor = RunPredictor.open(run)
    pairs, users = EdgePairs.of(predictor.graph, predictor.links.name), predictor.encoder.learned[predictor.node_type]
    items = predictor.ids(predictor.target_type, pairs.targets[pairs.sources == 4]).to_pylist()
    predictor.keep_layers()
    with serving(run) as client:
        (new,) = client.vectors(nodes=[{"neighbors": items}])
    known = predictor.outputs().embeddings[predictor.node_type][4]
    # The two differ by their own rows alone, before they are scaled to one length.
    basis = np.stack([known, users.mean_row() - users.rows[4].numpy()], 1)
    factors, *_ = np.linalg.lstsq(basis, new)
    assert (factors > 0).all() and basis @ factors == pytest.approx(new, abs=1e-4)


def test_the_pair_decoder_finds_the_common_neighbours_that_a_poor_encoder_misses(tmp_path):
    cliques = [(6 * at + a, 6 * at + b) for at in range(60) for a in range(6) for b in range(a)]
    store = imported(tmp_path, cliques, "--undirected", header="src,dst")
    dot, pair = (
        gm.train(store, tmp_path / decoder, task="link", hidden=2, max_steps=1, decoder=decoder)
        for decoder in ("dot", "pair")
    )
    assert pair["test_auc"] > 0.95 > dot["test_auc"] and pair["test_mrr"] > 2 * dot["test_mrr"]


@pytest.mark.parametrize("answers_compete", [True, False])
def test_reranking_orders_what_was_retrieved_and_leaves_the_rest_behind(monkeypatch, answers_compete):
    monkeypatch.setattr(sweeping, "RETRIEVED", 4)
    retriever = DotProduct(np.ones((1, 1), np.float32), -np.arange(8, dtype=np.float32)[:, None])
    decoder = Reranked(retriever, lambda _, targets: targets.astype(np.float32))
    answers, exclude = (CandidateLists.of(np.zeros(len(ids), int), np.array(ids), 1) for ids in ([0, 3, 6], [1]))
    best, ranks = sweeping.sweep(
        decoder, np.array([0]), k=2, answers=answers, exclude=exclude, answers_compete=answers_compete
    )
    assert best.numbers.tolist() == best.scores.tolist() == [[4, 3]]
    assert ranks.tolist() == ([4, 2, 6] if answers_compete else [3, 2, 4])


@pytest.mark.parametrize("model", ["sage", "lightgcn"])
def test_a_new_node_is_known_by_its_features(tmp_path, model):
    random, count = np.random.default_rng(0), 400  # A paper cites earlier ones on its topic.
    rows = [
        (new, old, new // 10) for new in range(40, count) for old in random.choice(range(new % 8, new, 8), 3, False)
    ]
    np.save(tmp_path / "topics.npy", (np.eye(8)[np.arange(count) % 8] + random.normal(0, 0.1, (count, 8))).astype("f4"))
    store = imported(
        tmp_path, rows, "--undirected", "--time", "when", "--features", tmp_path / "topics.npy", header="a,b,when"
    )
    results = gm.train(store, tmp_path / "run", task="link", model=model, epochs=10)
    assert results["settings"]["learn_rows"] == "featureless"
    assert results["test_auc"] > 0.85 and results["test_mrr"] > 2 * results["baselines"]["most_popular"]["mrr"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model sasrec", "have no times"),
        ("--model lightgcn --fanout 5,5", "takes all neighbours"),
        ("--model sasrec --fanout 5,6", "as many in each layer"),
        ("--model lightgcn --dropout 0.1", "has no such option"),
        ("--model lightgcn --preset small", "defaults of its own"),
        ("--task link --temperature 0.3", "only with --model lightgcn or sasrec"),
        ("--task embed --decoder pair", "only with --task link"),
    ],
)
def test_what_does_not_suit_is_refused(shop, cli, tmp_path, flags, message):
    assert message in cli("gnn", "train", shop["two-sided"], "--out", tmp_path / "run", *flags.split()).error
