"""Follow each tutorial to the letter, in an empty folder, with the graphmill that this Python has installed.

    python tutorials.py FOLDER [NAME ...]

A block of output must begin with words that the commands before it printed. A notebook's cells run as one script.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def run(line):
    done = subprocess.run(line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout.rstrip(), flush=True)
    assert done.returncode == 0, f"status {done.returncode}: {line}"
    return done.stdout


def wording(text):
    """Figures differ from machine to machine."""
    return " ".join(re.sub(r"\d+", "0", text).split())


def follow(page):
    """Only the ports differ from the page's: they are free ones."""
    printed, port = "", free_port()
    os.environ |= {"PET_MASTER_PORT": free_port()}  # torchrun's
    with ExitStack() as servers:
        for note, language, text in FENCE.findall(page.read_text("utf-8")):
            if note.startswith("save as: "):
                Path(note.removeprefix("save as: ")).write_text(text)
            elif language == "text":
                assert wording(" ".join(text.split()[:3])) in wording(printed), (
                    f"it did not print {text.splitlines()[0]}"
                )
            else:
                assert language == "sh", f"a block of {language} is not saved as a file"
                printed = ""
                for line in text.replace("\\\n", " ").splitlines():
                    print("$", line, flush=True)
                    if line.startswith("graphmill serve"):
                        server = subprocess.Popen(f"exec {line} --port {port}", shell=True, stdout=subprocess.PIPE)
                        servers.enter_context(server)
                        servers.callback(server.terminate)
                        assert server.stdout.readline().startswith(b"serving")
                    elif line.startswith("curl"):
                        line = line.replace("localhost:8000", f"--silent --noproxy '*' localhost:{port}")
                        assert "version" in json.loads(run(line))
                    else:
                        printed += run(line)


def run_notebook(path):
    cells = [
        "".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"
    ]
    Path("notebook.py").write_text("\n".join(cells))
    run("python notebook.py")


def main():
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:]
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    paths, failed = [path for path in sorted(folder.iterdir()) if not names or path.stem in names], []
    for path in paths:
        with tempfile.TemporaryDirectory() as empty:
            os.chdir(empty)
            started = time.monotonic()
            try:
                (run_notebook if path.suffix == ".ipynb" else follow)(path)
            except AssertionError as error:
                failed.append(f"{path.name}: {error}")
            print(f"== {path.name} took {time.monotonic() - started:.0f} s", flush=True)
            os.chdir(folder)
    if failed or not paths:
        sys.exit("\n".join(["These tutorials failed:", *failed]))
    print(f"All {len(paths)} tutorials passed.")


if __name__ == "__main__":
    main()
