"""The example server's `/embed`, and its limits."""

import json
import subprocess

import numpy as np
import pytest

from tests.examples.server import client
from tests.examples.server.client import connect, metric, post, stats
from tests.examples.server.process import COMMAND, environment, serving

WORDS = "Café owners in 東京 say that the rain 🌧 keeps customers at home. " * 4
TEXTS = [" ".join(WORDS.split()[start : start + n]) for n in range(1, 25) for start in (0, 5)]


@pytest.fixture(scope="module")
def port(folder):
    with serving() as (port, _):
        yield port


def embed(port, text):
    status, answer = post(port, {"text": text, "timeout": 60})
    assert status == 200, answer
    return np.array(answer["embedding"])


def together(port, texts):
    answers = client.together(port, "/embed", [{"text": text, "timeout": 60} for text in texts])
    return [(status, json.loads(body)) for status, body in answers]


def test_batched_answers_equal_single_ones(port):
    singles = [embed(port, text) for text in TEXTS]
    before = stats(port)
    batched = [answer["embedding"] for _, answer in together(port, TEXTS)]
    after = stats(port)
    np.testing.assert_allclose(batched, singles, atol=1e-5)
    assert after["answered"] - before["answered"] == len(TEXTS)
    assert after["batches"] - before["batches"] < len(TEXTS)


def test_a_list_longer_than_the_queue_gets_its_vectors_in_order(port):
    singles = [embed(port, text) for text in TEXTS]
    before = stats(port)["batches"]
    status, answer = post(port, {"texts": TEXTS * 5})
    assert status == 200
    np.testing.assert_allclose(answer["embeddings"], singles * 5, atol=1e-5)
    assert stats(port)["batches"] - before < 5 * len(TEXTS) / 2
    assert post(port, {"texts": []}) == (200, {"embeddings": []})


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
        ({"text": "a" * 40_000}, "text: String should have at most 32768"),
        ({"texts": ["a", ""]}, "texts.1: There is nothing"),
        ({"texts": ["a", "b", 7]}, "texts.2: Input should be a valid string"),
        ({"texts": ["a"] * 2049}, "texts: List should have at most 2048"),
        ({"text": "a", "texts": ["a"]}, "body: Give either"),
        ({"text": 7}, "text: Input should be a valid string"),
        ({"text": None}, "text: Input should be a valid string"),
        ({"text": ["a", "b"]}, "text: Input should be a valid string"),
        ({"text": "half \ud83d of a pair"}, "body: Invalid JSON"),
        ({"text": "a", "\udc00": 1}, "body: Invalid JSON"),
        ({}, "body: Give either"),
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


@pytest.mark.parametrize("route", ["/embed", "/generate"])
@pytest.mark.parametrize(
    ("headers", "start"),
    [
        ({"Content-Length": str(2**40)}, b""),
        ({"Transfer-Encoding": "chunked"}, b"1000\r\n%b\r\n" % (b" " * 4096) * 257),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversized_body_gets_413_before_it_ends(port, route, headers, start):
    with connect(port) as connection:
        connection.request("POST", route, start, headers)
        response = connection.getresponse()
        assert response.status == 413
        assert "over 1048576 bytes" in json.load(response)["detail"]


def test_a_body_at_the_limit_is_served_and_one_sent_whole_past_it_gets_413(port):
    assert post(port, b'{"text": "a"}'.ljust(2**20))[0] == 200
    assert post(port, b'{"text": "a"}'.ljust(2**20 + 1))[0] == 413
    assert post(port, b" " * 2**24)[0] == 413


def test_the_histograms_count_each_request_and_batch(port):
    def counts():
        return np.array(
            [
                metric(port, "request_duration_seconds_count", route="/embed", status="200"),
                metric(port, "request_duration_seconds_bucket", status="200", le="60.0"),
                metric(port, "request_duration_seconds_count", route="/embed", status="422"),
                metric(port, "batch_size_sum", route="/embed"),
                *(metric(port, "batch_size_bucket", le=le) for le in ("1.0", "4.0", "8.0", "32.0")),
                metric(port, "request_duration_seconds_count", route="/elsewhere"),
            ]
        )

    before = counts()
    embed(port, "one")
    assert post(port, {"texts": ["five"] * 5})[0] == 200
    assert post(port, {})[0] == 422
    assert post(port, {}, "/elsewhere")[0] == 404
    assert list(counts() - before) == [2, 2, 1, 6, 1, 1, 2, 2, 0]


def test_a_passed_deadline_gets_504(port):
    before = stats(port)["expired"]
    status, answer = post(port, {"text": "word " * 250, "timeout": 1e-6})
    assert status == 504
    assert "timeout" in answer["detail"]
    assert stats(port)["expired"] == before + 1
    assert post(port, {"texts": TEXTS, "timeout": 1e-6})[0] == 504


def test_overload_gets_503_and_then_passes(folder):
    with serving(EMBED_MODEL=str(folder), EMBED_MAX_QUEUE="2") as (port, _):
        statuses = [status for status, _ in together(port, ["word " * 250] * 32)]
        assert set(statuses) == {200, 503}
        counts = stats(port)
        assert counts["rejected"] + counts["rejected_at_gate"] == statuses.count(503)
        assert metric(port, "request_duration_seconds_count", status="503") == statuses.count(503)
        while (status := post(port, {"text": "calm", "timeout": 60})[0]) == 503:
            pass
        assert status == 200


def test_a_client_that_leaves_half_way_leaves_no_traceback(folder):
    with serving(EMBED_MODEL=str(folder)) as (port, _):
        with connect(port) as connection:
            connection.request("POST", "/embed", b"{", {"Content-Length": "100"})
        assert embed(port, "still here").shape == (384,)


def test_embedding_works_without_the_language_model(folder, tmp_path):
    with serving(GENERATE_MODEL=str(tmp_path)) as (port, _):
        status, answer = post(port, {"prompt": "Hello"}, "/generate")
        assert status == 503
        assert f"{str(tmp_path)!r} has no tokenizer.json" in answer["detail"]
        assert embed(port, "still here").shape == (384,)


def test_a_folder_without_the_model_is_named(tmp_path):
    env = environment(EMBED_MODEL=str(tmp_path))
    done = subprocess.run(COMMAND, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{str(tmp_path)!r} has no tokenizer.json" in done.stderr
    assert "Traceback" not in done.stderr
