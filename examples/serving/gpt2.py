"""The GPT-2 network in NumPy, so that the server needs no deep learning framework."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file


class GPT2:
    def __init__(self, config_file, weights_file):
        config = json.loads(Path(config_file).read_text())
        if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
            raise ValueError(f"{config_file} does not describe a GPT-2 model.")
        self.end_id = config["eos_token_id"]
        self._layers, self._heads = config["n_layer"], config["n_head"]
        self._width, self._epsilon = config["n_embd"], config["layer_norm_epsilon"]
        weights = load_file(weights_file)
        self._weights = {name.removeprefix("transformer."): weights[name] for name in weights}

    def new_cache(self, tokens):
        """Room for the attention keys and values of one sequence."""
        shape = self._layers, 2, self._heads, tokens, self._width // self._heads
        return np.empty(shape, np.float32)

    def __call__(self, ids, positions, caches):
        """The logits of each sequence's next token. The arguments have an entry for each sequence.

        All the new tokens go through each weight matrix together, which is what batching saves.
        Only attention is done by sequence, so there is no padding and none sees another.
        """
        ends = np.cumsum([len(new) for new in ids])
        tokens, places = self._weights["wte.weight"], self._weights["wpe.weight"]
        x = tokens[np.concatenate(ids)] + places[np.concatenate(positions)]
        for n in range(self._layers):
            qkv = self._linear(self._norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
            sequences = zip(np.split(qkv, ends[:-1]), positions, caches, strict=True)
            seen = [self._attend(own, at, cache[n]) for own, at, cache in sequences]
            x += self._linear(np.concatenate(seen), f"h.{n}.attn.c_proj")
            y = self._linear(self._norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            y = 0.5 * y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)))  # GELU
            x += self._linear(y, f"h.{n}.mlp.c_proj")
        return (tokens @ self._norm(x[ends - 1], "ln_f").T).T

    def _attend(self, qkv, positions, cache):
        heads = qkv.reshape(len(qkv), 3, self._heads, -1).transpose(1, 2, 0, 3)
        cache[:, :, positions] = heads[1:]
        queries, (keys, values) = heads[0], cache[:, :, : positions[-1] + 1]
        scores = queries @ keys.mT / keys.shape[-1] ** 0.5
        scores[:, positions[:, None] < np.arange(keys.shape[1])] = -np.inf
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = scores / scores.sum(-1, keepdims=True) @ values
        return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)

    def _linear(self, x, name):
        return x @ self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]

    def _norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._epsilon)
        return x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]
