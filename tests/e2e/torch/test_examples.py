import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [("transformers_generate", "France is Paris"), ("torch_attention", "both match torch")],
)
def test_example(name, printed, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.full
def test_sharded_example():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, EXAMPLES / "sharded_context.py"]
    printed = subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True, timeout=600
    )
    assert "rank 1 holds 300 keys and has the whole result" in printed.stdout
