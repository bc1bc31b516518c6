"""What a new user gets wrong, and how each command leads on to the next."""

import os
import shlex
import subprocess
import sys

import pytest

import graphmill as gm
from tests.graphs import learnable_graph


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    learnable_graph().save(folder / "store")
    gm.train(folder / "store", folder / "run", max_steps=1)
    (folder / "edges.csv").write_text(
        "user,item,liked\n" + "".join(f"u{n % 19},i{n % 23},{n % 2}\n" for n in range(200))
    )
    (folder / "config.yaml").write_text("out: published\n")
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate run", "'evaluate' is not a command. Did you mean 'eval'?"),
        ("gnn trian store", "Did you mean 'train'?"),
        ("gnn", "gnn {train,predict} [flags]\nerror: it needs a command"),
        ("gnn train store --epoch 3", "--epoch is not a flag of this command. Did you mean --epochs?"),
        ("gnn train store --batchsize=3", "Did you mean --batch-size? See `graphmill gnn train --help`"),
        ("gnn train store --model gatt", "'gatt' is not a model. Did you mean 'gat'?"),
        ("kge train store --mode it's", '--mode cannot be "it\'s"'),
        ("import", "import STORE (--edges F | --triples F | --from PATH | --dataset NAME) [flags]"),
        ("gnn train my store", "'store' is one word too many"),
        ("gnn predict run", "usage: graphmill gnn predict RUN --out FILE [flags]\nerror: it needs"),
        ("import new", "it needs one of --edges --triples --from --dataset"),
        ("kge predict run --encoding ansii", "'ansii' is not an encoding"),
        ("gnn train edges.csv", "but a file. If it is a table, make a store of it"),
        ("gnn train run", "run: is not a store or a partition, but a run"),
        ("gnn predict store -o p.csv", "is not a run or a stream's folder, but a store. Train on it"),
        ("serve store", "is not a run or a stream's folder, but a store"),
        ("rollback run", "is not a stream's folder, but a run"),
        ("info config.yaml", "a config to `graphmill stream`"),
        ("profile run", "was trained without --profile"),
        ("profile run -d run", "give one folder"),
    ],
)
def test_a_mistake_gets_a_short_answer_that_leads_on(cli, command, message):
    said = cli(*command.split()).error
    assert message in said and len(said.splitlines()) <= 2


def test_a_wrong_path_is_refused_before_torch_is_loaded():
    script = (
        "import sys; from graphmill.cli.main import main; print(main(['gnn', 'train', 'stor']), 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2 False\n"


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("--edges edges.csv --two-sided", "recommender"),
        ("--edges edges.csv --edge-label liked", "auto"),
        ("--triples edges.csv --columns user,liked,item", "completion"),
    ],
)
def test_the_next_command_that_import_names_works(cli, flags, task):
    last = cli("import", "my store", "--force", *flags.split()).stdout.splitlines()[-1]
    assert cli(*shlex.split(last.removeprefix("Next: graphmill")), "--budget", "1s", "--force").status == 0
    assert cli("info", "RUN", "--json").json["task"] == task


def test_commands_take_the_same_words_for_the_same_things(cli, folder):
    assert cli("gnn", "train", "store", "--model", "GraphSAGE", "--max-steps", 1, "--json").json["steps"] == 1
    rows = cli("gnn", "predict", "store-run", "-o", "valid.csv", "--split", "Validation", "--json").json["rows"]
    assert rows == len(gm.open("store").splits["valid"])
    assert cli("help", "gnn", "predict").stdout == cli("gnn", "predict", "--help").stdout


def test_a_name_that_the_terminal_cannot_show_is_escaped(spawn, folder):
    (folder / "größe").symlink_to("store")
    assert spawn("info", "größe", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout.read().startswith("gr\\xf6")


def test_a_list_of_ids_in_another_encoding_is_read_when_that_is_named(cli, folder):
    (folder / "ids.txt").write_bytes("Clés\n7\n".encode("cp1252"))
    words = "gnn", "predict", "run", "--ids", "ids.txt", "-o", "some.csv", "--json"
    assert "--encoding cp1252" in cli(*words).error
    assert cli(*words, "--encoding", "cp1252").json["rows"] == 1
