"""What peer.py needs of llama.cpp. It runs with the library's defaults, as its own llama-bench does."""

import functools
import os

import llama_cpp
import numpy as np

from arrays import ArraySide
from gguf_export import exported

# The library keeps a pointer to this, so it must outlive every call.
QUIET = llama_cpp.llama_log_callback(lambda _level, _text, _data: None)
llama_cpp.llama_log_set(QUIET, None)
llama_cpp.llama_backend_init()


class Llama:
    """A model, with a context for one sequence of up to `length` tokens."""

    def __init__(self, model, weights, length):
        self.model = self.context = self.batch = None
        path = exported(model, weights)
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
        self.context = self.model and llama_cpp.llama_init_from_model(self.model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.batch = llama_cpp.llama_batch_init(length, 0, 1)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.bytes = llama_cpp.llama_model_size(self.model)

    def close(self):
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def logits(self, ids, start=0, last=1):
        """The logits of the `last` of `ids`, which follow `start` cached tokens. The next call overwrites them."""
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, i >= len(ids) - last
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if llama_cpp.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (last, self.vocabulary))

    def generate(self, ids, count):
        tokens = [int(self.logits(ids).argmax())]
        for start in range(len(ids), len(ids) + count - 1):
            tokens.append(int(self.logits(tokens[-1:], start).argmax()))
        return np.array([tokens])


class Side(ArraySide):
    def __init__(self, _device):
        features = llama_cpp.llama_print_system_info().decode()
        level = next((name for name in ("AVX512", "AVX2", "NEON") if f"{name} = 1" in features), "no SIMD")
        self.description = f"of llama-cpp-python {llama_cpp.__version__} on {level}"
        self.llama = None

    def calls(self, row, sets):
        options, prompts = row["options"], [ids[0].tolist() for (ids,) in sets]
        if self.llama:
            self.llama.close()
        self.llama = llama = Llama(options["model"], options["weights"], len(prompts[0]) + options["tokens"])
        calls = [functools.partial(llama.generate, ids, options["tokens"]) for ids in prompts]
        return calls, lambda: llama.logits(prompts[0]).copy()
