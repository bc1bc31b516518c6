import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import graphmill as gm


@pytest.fixture
def write(tmp_path):
    """Save text, bytes, an array, or a dict in the form that the file's name says."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            np.save(path, content)
        elif isinstance(content, dict) and path.suffix == ".parquet":
            with path.open("wb") as file:
                pyarrow.parquet.write_table(pa.table(content), file)
        elif isinstance(content, dict) and path.suffix == ".npz":
            np.savez_compressed(path, **content)
        else:
            content = json.dumps(content) if isinstance(content, dict | list) else content
            content = content.encode() if isinstance(content, str) else content
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        return path

    return save


@pytest.fixture
def attempt(cli, write, tmp_path):
    """Run `import`. Each keyword is a flag, with CSV text or with a file's name and content."""

    def run(*flags, **files):
        for flag, file in files.items():
            flags += f"--{flag}", write(*file) if isinstance(file, tuple) else write(f"{flag}.csv", file)
        return cli("import", tmp_path / "store", "--force", "--json", *flags)

    return run


@pytest.fixture
def imported(attempt):
    """Import, and open the store. `imported.summary` and `imported.notices` are those of the last call."""

    def run(*flags, **files):
        outcome = attempt(*flags, **files)
        run.summary, run.notices = outcome.json, outcome.stderr
        return gm.open(run.summary["path"])

    return run


@pytest.fixture
def refused(attempt, tmp_path):
    """Import what is bad, see that nothing is left behind, and return the message."""

    def run(*flags, **files):
        before = sorted(tmp_path.glob("store/*/*"))
        message = attempt(*flags, **files).error
        assert sorted(tmp_path.glob("store/*/*")) == before
        assert not list(tmp_path.glob(".store*"))
        return message[message.rindex("error: ") :]

    return run
