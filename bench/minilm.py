"""PyTorch's side of bench/minilm.exs.

Usage: python minilm.py MODEL_FOLDER THREADS INPUTS OUTPUT

Writes the hidden states for INPUTS to OUTPUT and prints PyTorch's version. Then, for each line that
it reads, it runs the model that many times and prints the microseconds of each run.
"""

import sys
import time

import safetensors.torch
import torch
import transformers

folder, threads, inputs_path, output_path = sys.argv[1:]
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
torch.set_num_threads(int(threads))
model = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False).eval()
inputs = safetensors.torch.load_file(inputs_path)


def microseconds():
    start = time.perf_counter_ns()
    model(**inputs)
    return (time.perf_counter_ns() - start) // 1000


with torch.inference_mode():
    hidden_state = model(**inputs).last_hidden_state.contiguous()
    safetensors.torch.save_file({"hidden_state": hidden_state}, output_path)
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        print(*(microseconds() for _ in range(int(line))), flush=True)
