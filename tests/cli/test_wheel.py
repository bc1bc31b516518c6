import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder


def test_the_wheel_is_pure_complete_and_never_writes_to_itself(tmp_path, pytestconfig):
    (wheel,) = WheelBuilder(str(pytestconfig.rootpath)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    source = pytestconfig.rootpath / "src"
    files = {path.relative_to(source) for path in source.rglob("*.*") if "__pycache__" not in path.parts}
    assert all((tmp_path / "site" / file).exists() for file in files)

    before = set((tmp_path / "site").rglob("*"))
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    # A home that cannot be written to, either: the kernels then go to the temporary folder.
    environment |= {
        "PYTHONPATH": "site",
        "PYTHONDONTWRITEBYTECODE": "1",
        "XDG_CACHE_HOME": os.devnull,
        "TMPDIR": str(tmp_path),
    }
    script = "import graphmill as gm; print(gm.__file__, len(next(iter(gm.batches([1, 2], 2, shuffle=True))).seeds))"
    finished = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert finished.stdout == f"{tmp_path}/site/graphmill/__init__.py 2\n", finished.stderr
    assert set((tmp_path / "site").rglob("*")) == before
    assert list(tmp_path.glob("graphmill-kernels-*/**/*.nbc"))
