"""The language model, as a generator that gives a batch of prompts a token at a time."""

import os
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from .gpt2 import GPT2
from .hub import model_files

MODEL = os.environ.get("GENERATE_MODEL") or "distilbert/distilgpt2"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_tokens: int
    temperature: float
    seed: int


class Sequence:
    """A prompt's progress. Its random draws are its own, so its neighbours change nothing."""

    def __init__(self, prompt, network):
        self._prompt, self._end_id = prompt, network.end_id
        self._rng = np.random.default_rng(prompt.seed)
        self.left = prompt.max_tokens
        self.cache = network.new_cache(len(prompt.ids) + prompt.max_tokens)
        self.ids, self.positions = prompt.ids, np.arange(len(prompt.ids))  # not yet in the cache

    def advance(self, logits):
        """The next token, or `StopIteration` where the model ends the text."""
        if temperature := self._prompt.temperature:
            # The largest of these is a draw from softmax(logits / temperature).
            logits = logits + temperature * self._rng.gumbel(size=len(logits))
        token = int(logits.argmax())
        if token == self._end_id:
            self.left = 0
            return StopIteration
        self.left -= 1
        self.ids, self.positions = [token], self.positions[-1:] + 1
        return token


class Generator:
    """Holds nothing until `load`."""

    network = None

    def load(self):
        names = "tokenizer.json", "config.json", "model.safetensors"
        tokenizer_file, *network_files = model_files(MODEL, *names)
        self.tokenizer = Tokenizer.from_file(tokenizer_file)
        self.tokenizer.no_truncation()
        self.network = GPT2(*network_files)

    def generate(self, prompts):
        """Yield lists with an entry for each prompt: its next token, or `StopIteration`."""
        sequences = [Sequence(prompt, self.network) for prompt in prompts]
        while live := [sequence for sequence in sequences if sequence.left]:
            logits = self.network(
                [s.ids for s in live], [s.positions for s in live], [s.cache for s in live]
            )
            tokens = {s: s.advance(row) for s, row in zip(live, logits, strict=True)}
            yield [tokens.get(sequence, StopIteration) for sequence in sequences]
