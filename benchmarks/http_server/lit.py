"""The example's model behind LitServe, with batching on."""

import argparse
from collections import defaultdict

import litserve
from serving import embed

import asyncloader as al

from . import DEADLINE

PAD = al.collate.Pad(mask=True)


class Embeddings(litserve.LitAPI):
    def setup(self, device):
        embed.encoder.load()

    def decode_request(self, request):
        return embed.tokenize(request["text"])

    def batch(self, inputs):
        return inputs

    def predict(self, texts):
        """LitServe cannot batch by length, so its batches are split here to save padding."""
        groups = defaultdict(list)
        for row, ids in enumerate(texts):
            groups[embed.bucket(ids)].append(row)
        vectors = {}
        for rows in groups.values():
            batch = PAD([texts[row] for row in rows])
            vectors.update(zip(rows, embed.encoder(batch), strict=True))
        return [vectors[row] for row in range(len(texts))]

    def encode_response(self, output):
        return embed.respond(output)  # a dict would go through FastAPI's slow general encoder


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    litserve.LitServer(
        Embeddings(max_batch_size=32, batch_timeout=0.002, api_path="/embed"),
        accelerator="cpu",
        workers_per_device=embed.CONCURRENCY,
        # It limits only the time in the queue. At the whole deadline, every answer would be late.
        timeout=DEADLINE / 2,
        fast_queue=False,  # with few cores, its broker costs more than it saves
        disable_openapi_url=True,
    ).run(
        host="127.0.0.1",
        port=parser.parse_args().port,
        num_api_servers=1,
        generate_client_file=False,
        log_level="critical",
        access_log=False,
    )


if __name__ == "__main__":
    main()
