"""The example server's `/generate`."""

import json
import subprocess
import sys

import pytest

from tests.examples.server.client import lines, metric, post, sent, together
from tests.examples.server.process import environment, serving

PROMPTS = [
    "The capital of France is",
    "A",
    "Café owners in 東京 say that the rain keeps customers at home, and so they",
    "東京 東京 東京 東京",  # continued with characters that span tokens
    "Thanks for reading!\n\nAdvertisements",  # soon ended by the model
]
REFERENCE = """
import json, sys
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel
import torch
model = GPT2LMHeadModel.from_pretrained(sys.argv[1])
tokenizer = Tokenizer.from_file(sys.argv[1] + "/tokenizer.json")
for prompt in sys.argv[2:]:
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    new = model.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :].tolist()
    print(json.dumps([new, tokenizer.decode(new)]))
"""


@pytest.fixture(scope="module")
def port(language_model):
    with serving() as (port, _):
        yield port


def generate(port, *queries):
    answers = together(port, "/generate", queries)
    assert {status for status, _ in answers} == {200}
    return [lines(body) for _, body in answers]


def test_greedy_tokens_are_those_of_transformers(port, language_model):
    command = [sys.executable, "-c", REFERENCE, language_model, *PROMPTS]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    streams = generate(port, *({"prompt": p, "max_tokens": 10, "temperature": 0} for p in PROMPTS))
    assert {stream[-1]["finish"] for stream in streams} == {"length", "end"}
    for (*pieces, last), (tokens, text) in zip(streams, lines(done.stdout), strict=True):
        ended = [50256] * (last["finish"] == "end")
        assert [piece["token"] for piece in pieces] + ended == tokens
        assert "".join(piece["text"] for piece in pieces) == text.rstrip("\ufffd")


def test_prompts_share_batches_and_each_gets_what_it_gets_alone(port):
    queries = [{"prompt": p, "max_tokens": 3 + 2 * n, "seed": n} for n, p in enumerate(PROMPTS)]
    queries.append(queries[2] | {"seed": 99})
    alone = [generate(port, query)[0] for query in queries]
    before = metric(port, "batch_size_count", route="/generate")
    assert generate(port, *queries) == alone
    assert metric(port, "batch_size_count", route="/generate") - before < len(queries)
    assert alone[-1] != alone[2]


def test_a_client_that_leaves_does_not_change_its_neighbour(port):
    query = {"prompt": PROMPTS[0], "max_tokens": 8}
    (alone,) = generate(port, query)
    with sent(port, "/generate", [query | {"max_tokens": 256}, query]) as (leaver, stayer):
        with leaver.getresponse() as response:
            assert json.loads(response.readline()) == alone[0]
        leaver.close()
        assert lines(stayer.getresponse().read()) == alone


def test_overload_gets_503_and_leaves_embedding_alone(port):
    query = {"prompt": "A", "max_tokens": 3}
    with sent(port, "/generate", [query] * 100) as connections:
        assert post(port, {"text": "calm", "timeout": 60})[0] == 200
        statuses = {connection.getresponse().status for connection in connections}
    assert statuses == {200, 503}


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"prompt": ""}, "prompt: "),
        ({"prompt": " word" * 257}, "prompt: 257 tokens are over 256"),
        ({"prompt": "a", "max_tokens": 257}, "max_tokens: "),
        ({"prompt": "a", "temperature": float("nan")}, "temperature: "),
        ({"prompt": "a", "seed": -1}, "seed: "),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_gets_422_with_its_cause(port, body, complaint):
    while (answer := post(port, body, "/generate"))[0] == 503:
        pass  # the gate may still be shut
    assert answer[0] == 422
    assert answer[1]["detail"].startswith(complaint)
