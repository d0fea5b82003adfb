"""The embedding model, on ONNX Runtime."""

import os

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from .hub import model_files

MODEL = os.environ.get("EMBED_MODEL") or "Xenova/all-MiniLM-L6-v2"
THREADS = int(os.environ.get("EMBED_THREADS") or 1)


def files():
    return model_files(MODEL, "tokenizer.json", "onnx/model.onnx")


class Encoder:
    """Holds nothing until `load`, so that a batcher can be made of it at import time."""

    def load(self):
        tokenizer_file, network_file = files()
        self.tokenizer = Tokenizer.from_file(tokenizer_file)
        # The file's own settings would pad every text, and cut a long one silently.
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        # A thread that spins between operators takes a core from the event loop.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(network_file, options, ["CPUExecutionProvider"])

    def __call__(self, batch):
        """Each row's token vectors, averaged without the padding and scaled to length 1."""
        ids, mask = batch
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        (states,) = self.session.run(["last_hidden_state"], inputs)
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
