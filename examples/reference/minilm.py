"""Writes minilm.safetensors: token ids, and PyTorch's hidden states for them.

Usage: python minilm.py [MODEL_FOLDER]
"""

import pathlib
import sys

import safetensors.torch
import torch
import transformers

# The first is the shortest, so that its row also checks the attention mask.
SENTENCES = ["The cat sleeps.", "Compilers turn programs into machine code."]

source = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
inputs = transformers.AutoTokenizer.from_pretrained(source)(SENTENCES, padding=True, return_tensors="pt")
with torch.inference_mode():
    hidden_state = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state

tensors = {name: inputs[name].to(torch.int32) for name in ("input_ids", "attention_mask")}
path = pathlib.Path(__file__).with_suffix(".safetensors")
safetensors.torch.save_file({**tensors, "hidden_state": hidden_state.contiguous()}, path)
