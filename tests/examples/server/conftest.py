import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.server.process import environment

DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
try:
    print([hf_hub_download(sys.argv[1], name) for name in sys.argv[2:]][0])
except Exception as error:
    print(repr(error))
    raise SystemExit(3)
"""


def download(model, *names):
    """The model's folder in the Hub's cache."""
    command = [sys.executable, "-c", DOWNLOAD, model, "tokenizer.json", *names]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if done.returncode == 3:
        pytest.skip(f"{model} cannot be downloaded: {done.stdout.strip()}")
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip()).parent


@pytest.fixture(scope="session")
def folder():
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="session")
def language_model(folder):
    """It needs `folder` because the server does not start without the embedding model."""
    return download("distilbert/distilgpt2", "config.json", "model.safetensors")
