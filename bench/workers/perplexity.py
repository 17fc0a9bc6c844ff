"""llama.cpp's side of perplexity.exs: python perplexity.py MODEL TOKENS.json prints f32's, Q8_0's and Q4_0's measures."""

import json
import pathlib
import sys

import numpy as np

from side_llama_cpp import Llama


def log_probabilities(llama, ids):
    """Those of each token after the first."""
    logits = llama.logits(ids, last=len(ids))[:-1]
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main(model, path):
    chunks = json.loads(pathlib.Path(path).read_text())
    llamas = [Llama(model, weights, len(chunks[0])) for weights in ("f32", "8", "4")]
    measures = [{"bytes": llama.bytes, "losses": [], "kl": 0.0} for llama in llamas]
    for ids in chunks:
        found = [log_probabilities(llama, ids) for llama in llamas]
        for logs, measure in zip(found, measures):
            measure["losses"] += (-logs[np.arange(len(logs)), ids[1:]]).tolist()
            measure["kl"] += float((np.exp(found[0]) * (found[0] - logs)).sum(1).mean()) / len(chunks)
    print(json.dumps(measures))


main(*sys.argv[1:])
