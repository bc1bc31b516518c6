"""The peers' environments, one folder each, for Linux on x86-64."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Peer:
    proof: str  # Python that runs only in a working environment.
    conda: str = ""  # Without any, it is a virtual environment of this Python.
    conda_alone: str = ""  # installed without what it asks for
    pip: str = ""


_OPENBLAS = "libblas=*=*openblas libopenblas=*=openmp*"  # Faster than MKL for these peers, on an AMD processor.
PEERS = {
    "graphbolt": Peer(
        "import dgl.graphbolt",
        conda=f"python=3.11 pytorch=2.3.1=cpu_generic* {_OPENBLAS} torchdata=0.7.1 numpy=1.26.4 metis=5.1.1 "
        "liburing=2.7 networkx pandas psutil pydantic pyyaml requests scipy tqdm",
        conda_alone="dgl=2.3.0=py311h1772aec_0",  # It would bring TensorFlow.
    ),
    "pyg": Peer(
        "from torch_geometric import typing; assert typing.WITH_PYG_LIB and typing.WITH_TORCH_SPARSE",
        conda=f"python=3.11 pytorch=2.7.1=cpu_generic* {_OPENBLAS} pytorch_geometric=2.7.0 pyg-lib=0.4.0=cpu* "
        "pytorch_scatter=2.1.2=cpu* pytorch_sparse=0.6.18",
    ),
    "dglke": Peer(
        "import dglke.train",
        conda="python=3.7 pip",  # The last Python with a wheel of the DGL that it needs.
        pip="dglke==0.1.2 dgl==0.4.3.post2 torch==1.12.1 numpy==1.21.6 scipy==1.7.3 networkx==2.6.3",
    ),
    "pbg": Peer(
        "import torchbiggraph.train",
        # Later releases of setuptools lack pkg_resources.
        pip="torchbiggraph==1.0.0 torch==2.13.0 setuptools==79.0.1 numpy==2.4.6 h5py==3.16.0 attrs==26.1.0",
    ),
    "pykeen": Peer(
        "import pykeen.training",
        pip="pykeen==1.11.1 torch==2.13.0 numpy==2.4.6 pandas==3.1.2 scipy==1.17.1 class_resolver==0.8.2",
    ),
    "implicit": Peer("import implicit.als", pip="implicit==0.7.3 numpy==2.4.6 scipy==1.17.1"),
    "msprof": Peer("import msprof_analyze", pip="msprof-analyze==26.2.0"),
    "hta": Peer("import hta.trace_analysis", pip="HolisticTraceAnalysis==0.5.0"),
}


def is_installed(name: str, peers: Path) -> bool:
    command, environment = [peers / name / "bin/python", "-c", PEERS[name].proof], {"DGLBACKEND": "pytorch"}
    return (
        command[0].exists()
        and not subprocess.run(command, env=os.environ | environment, capture_output=True).returncode
    )


def install(name: str, peers: Path) -> None:
    peer, folder = PEERS[name], peers / name
    conda = "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", folder
    commands = [["micromamba", "create", *conda, *peer.conda.split()]] if peer.conda else []
    commands = commands or [[sys.executable, "-m", "venv", "--clear", folder]]
    commands += [["micromamba", "install", *conda, "--no-deps", peer.conda_alone]] * bool(peer.conda_alone)
    commands += [[folder / "bin/python", "-m", "pip", "install", "--quiet", *peer.pip.split()]] * bool(peer.pip)
    for command in [*commands, [folder / "bin/python", "-c", peer.proof]]:
        subprocess.run(command, env=os.environ | {"DGLBACKEND": "pytorch"}, stdout=sys.stderr, check=True)
