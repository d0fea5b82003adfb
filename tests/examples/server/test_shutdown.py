"""The example server after SIGTERM."""

import json
import signal

import pytest

from tests.examples.server.client import connect, lines, post, sent, stats
from tests.examples.server.process import serving, wait_for

PROMPT = {"prompt": "One, two, three, one, two, three,", "temperature": 0}


def test_open_requests_finish_and_new_ones_are_refused(language_model):
    with (
        serving("--drain", "100") as (port, process),
        sent(port, "/generate", [PROMPT | {"max_tokens": 40}]) as (streaming,),
    ):
        stream = streaming.getresponse()
        with sent(port, "/embed", [{"texts": ["a few words"] * 500}]) as (listing,):
            while not stats(port)["requests"]:
                pass
            process.terminate()
            wait_for(process, "Waiting for connections")
            with pytest.raises(ConnectionRefusedError):
                post(port, {"text": "too late"})
            assert len(json.load(listing.getresponse())["embeddings"]) == 500
        *pieces, last = lines(stream.read())
        assert (len(pieces), last) == (40, {"finish": "length"})
        assert process.wait(30) == -signal.SIGTERM


def test_what_outlasts_the_drain_is_told_so(language_model):
    with (
        serving("--drain", "0.1") as (port, process),
        sent(port, "/generate", [PROMPT | {"max_tokens": 256}]) as (streaming,),
    ):
        stream = streaming.getresponse()
        with sent(port, "/embed", [{"texts": ["word " * 80] * 2000}]) as (listing,):
            while not stats(port)["requests"]:
                pass
            process.terminate()
            response = listing.getresponse()
            assert response.status == 503
            assert "closed" in json.load(response)["detail"]
        *pieces, last = lines(stream.read())
        assert "token" in pieces[0]
        assert "closed" in last["error"]
        assert process.wait(30) == -signal.SIGTERM


def test_a_body_that_stalls_past_the_drain_gets_503(folder):
    with serving("--drain", "0") as (port, process), connect(port) as connection:
        connection.request("POST", "/embed", b'{"text": ', {"Content-Length": "99"})
        stats(port)  # by now the server has the first request too
        process.terminate()
        response = connection.getresponse()
        assert response.status == 503
        assert "stopping" in json.load(response)["detail"]
        assert process.wait(30) == -signal.SIGTERM
