import pyarrow as pa
import pyarrow.parquet
import pytest

from graphmill.prediction.names import DisplayNames
from graphmill.support.errors import InputError


def written(tmp_path, text, name="names.csv"):
    (path := tmp_path / name).write_text(text)
    return path


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n1,Alien\n02,"Up, Up"\n1,Again\n3,\n',
        "1\tAlien\n02\tUp, Up\n",
        "Title;Year;Movie ID\nAlien;1979;1\nUp, Up;2009;02\n",
        'code,type,label\n1,horror,Alien\n02,comedy,"Up, Up"\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    names = DisplayNames.read(written(tmp_path, text), ["movie"])
    assert names.of([1, "02", 2, 3], "movie").to_pylist() == ["Alien", "Up, Up", None, None]


def test_types_keep_equal_ids_apart(tmp_path):
    pyarrow.parquet.write_table(
        pa.table({"type": ["user", "Movie"], "id": [1, 1], "name": ["Ada", "Alien"]}), path := tmp_path / "n.parquet"
    )
    table = DisplayNames.read(path, ["user", "movie"]).added(
        pa.table({"id": [1, 2], "prediction": [2, 1]}), {"id": "user", "prediction": "movie"}
    )
    assert table.to_pydict() == {
        "id": [1, 2],
        "id_name": ["Ada", None],
        "prediction": [2, 1],
        "prediction_name": [None, "Alien"],
    }
    films = DisplayNames.read(written(tmp_path, "movie_id,title\n1,Alien\n"), ["user", "movie"])
    assert [films.of([1], kind).to_pylist() for kind in ("user", "movie")] == [[None], ["Alien"]]


def test_tables_that_name_nothing_are_refused(tmp_path):
    for text, cause in ("id\n1\n2\n", "no table of names"), ("id,name\n1,\n", "no row with both"):
        with pytest.raises(InputError, match=cause):
            DisplayNames.read(written(tmp_path, text))
    with pytest.raises(InputError, match="names none of the model's ids"):
        DisplayNames.read(written(tmp_path, "id,name\n1,Alien\n")).require_some(pa.array(["Q1"]))
