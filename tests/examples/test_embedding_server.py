"""The example server, started as a user starts it, on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from tests import ROOT

COMMAND = [sys.executable, ROOT / "examples" / "embedding_server.py", "--port", "0"]
NAME = "Xenova/all-MiniLM-L6-v2"
WORDS = "Café owners in 東京 say that the rain 🌧 keeps customers at home. " * 4
TEXTS = [" ".join(WORDS.split()[start : start + n]) for n in range(1, 25) for start in (0, 5)]


def environment(**settings):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("EMBED_")}
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "FASTAPI_OTEL_AUTO_CONFIGURE": "false"}
    return kept | own | {"HF_HUB_DISABLE_TELEMETRY": "1"} | settings


@pytest.fixture(scope="module")
def folder():
    """The model's folder in the Hub's cache."""
    script = (
        "from huggingface_hub import hf_hub_download\n"
        "try:\n"
        f"    hf_hub_download({NAME!r}, 'onnx/model.onnx')\n"
        f"    print(hf_hub_download({NAME!r}, 'tokenizer.json'))\n"
        "except Exception as error:\n"
        "    print(repr(error))\n"
        "    raise SystemExit(3)\n"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if done.returncode == 3:
        pytest.skip(f"{NAME} cannot be downloaded: {done.stdout.strip()}")
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip()).parent


@contextlib.contextmanager
def serving(**settings):
    """Yield the port. Afterwards Ctrl-C must end the server, with no traceback in its log."""
    env = environment(**settings)
    with subprocess.Popen(COMMAND, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"running on http://127\.0\.0\.1:(\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield int(found[1])
            process.send_signal(signal.SIGINT)
            log += process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert "Traceback" not in log
    assert process.returncode == 0


@pytest.fixture(scope="module")
def port(folder):
    with serving() as port:
        yield port


def connect(port):
    return contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60))


def post(port, body):
    with connect(port) as connection:
        connection.request("POST", "/embed", body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def embed(port, text):
    status, answer = post(port, {"text": text, "timeout": 60})
    assert status == 200, answer
    return np.array(answer["embedding"])


def stats(port):
    with connect(port) as connection:
        connection.request("GET", "/stats")
        return json.load(connection.getresponse())


def together(port, texts):
    """Send every text before reading any answer."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(port)) for _ in texts]
        for connection in connections:
            connection.request("GET", "/stats")  # so that all have been accepted
            connection.getresponse().read()
        for connection, text in zip(connections, texts, strict=True):
            connection.request("POST", "/embed", json.dumps({"text": text, "timeout": 60}))
        responses = [connection.getresponse() for connection in connections]
        return [(response.status, json.load(response)) for response in responses]


def test_batched_answers_equal_single_ones(port):
    singles = [embed(port, text) for text in TEXTS]
    before = stats(port)
    batched = [answer["embedding"] for _, answer in together(port, TEXTS)]
    after = stats(port)
    np.testing.assert_allclose(batched, singles, atol=1e-5)
    assert after["answered"] - before["answered"] == len(TEXTS)
    assert after["batches"] - before["batches"] < len(TEXTS)


def test_embeddings_have_unit_length_and_follow_meaning(port):
    texts = ["How do I reset my password?", "I forgot my login details", "Boil the pasta"]
    vectors = np.array([embed(port, text) for text in texts])
    assert vectors.shape == (3, 384)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]


def test_the_longest_text_is_read_to_its_end(port):
    start = "word " * 253
    assert np.abs(embed(port, start + "cat") - embed(port, start + "tax")).max() > 1e-3


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"text": ""}, "text: There is nothing"),
        ({"text": " \n\u200b\0"}, "text: There is nothing"),
        ({"text": "word " * 255}, "text: 257 tokens are over 256"),
        ({"text": "a" * 40_000}, "body: It is over 32768 bytes"),
        ({"text": 7}, "text: Input should be a valid string"),
        ({"text": None}, "text: Input should be a valid string"),
        ({"text": ["a", "b"]}, "text: Input should be a valid string"),
        ({"text": "half \ud83d of a pair"}, "body: Invalid JSON"),
        ({"text": "a", "\udc00": 1}, "body: Invalid JSON"),
        ({}, "text: Field required"),
        ({"text": "a", "timout": 1}, "timout: Extra inputs"),
        ({"text": "a", "timeout": 0}, "timeout: "),
        ({"text": "a", "timeout": float("nan")}, "timeout: "),
        (["a"], "body: Input should be an object"),
        (b"", "body: Invalid JSON"),
        ('{"text": "café"}'.encode("latin-1"), "body: Invalid JSON"),
        (b"[" * 5000, "body: Invalid JSON"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_gets_422_with_its_cause(port, body, complaint):
    status, answer = post(port, body)
    assert status == 422
    assert answer["detail"].startswith(complaint)


def test_bad_requests_leave_their_neighbours_alone(port):
    expected = embed(port, "a good text")
    answers = together(port, ["a good text", "", "\ud800", "word " * 300] * 8)
    assert [status for status, _ in answers] == [200, 422, 422, 422] * 8
    for _, answer in answers[::4]:
        np.testing.assert_allclose(answer["embedding"], expected, atol=1e-5)


def test_a_passed_deadline_gets_504(port):
    before = stats(port)["expired"]
    status, answer = post(port, {"text": "word " * 250, "timeout": 1e-6})
    assert status == 504
    assert "timeout" in answer["detail"]
    assert stats(port)["expired"] == before + 1


def test_overload_gets_503_and_then_passes(folder):
    with serving(EMBED_MODEL=str(folder), EMBED_MAX_QUEUE="2") as port:
        statuses = [status for status, _ in together(port, ["word " * 250] * 32)]
        assert set(statuses) == {200, 503}
        counts = stats(port)
        assert counts["rejected"] + counts["rejected_at_gate"] == statuses.count(503)
        while (status := post(port, {"text": "calm", "timeout": 60})[0]) == 503:
            pass
        assert status == 200


def test_a_client_that_leaves_half_way_leaves_no_traceback(folder):
    with serving(EMBED_MODEL=str(folder)) as port:
        with connect(port) as connection:
            connection.request("POST", "/embed", b"{", {"Content-Length": "100"})
        assert embed(port, "still here").shape == (384,)


def test_a_folder_without_the_model_is_named(tmp_path):
    env = environment(EMBED_MODEL=str(tmp_path))
    done = subprocess.run(COMMAND, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{str(tmp_path)!r} has no tokenizer.json" in done.stderr
    assert "Traceback" not in done.stderr
