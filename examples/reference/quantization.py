"""Writes quantization.json: what PyTorch generates with the weights that Rexla.Quantization saves."""

import subprocess
import tempfile

import safetensors.torch
import torch
import transformers

from support import FOLDER, source, write_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nName the planets of the solar system.<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKENS = 24

SAVE = """
[name, bits, path] = System.argv()
{:ok, info} = Bumblebee.load_model(Examples.repository(name), backend: {Rexla.Backend, client: :host})
{model, params} = Rexla.Quantization.quantize(info.model, info.params, bits: String.to_integer(bits))
Rexla.Quantization.save!(path, model, params)
"""

# Bumblebee's name for each dense layer of a block, and transformers'.
LAYERS = {
    "self_attention.query": "self_attn.q_proj",
    "self_attention.key": "self_attn.k_proj",
    "self_attention.value": "self_attn.v_proj",
    "self_attention.output": "self_attn.o_proj",
    "ffn.gate": "mlp.gate_proj",
    "ffn.intermediate": "mlp.up_proj",
    "ffn.output": "mlp.down_proj",
}


def saved(bits):
    with tempfile.NamedTemporaryFile() as file:
        command = ["scripts/mix", "run", "-r", "examples/support.exs", "-e", SAVE, "--", MODEL, str(bits), file.name]
        subprocess.run(command, cwd=FOLDER.parent.parent, check=True)
        with open(file.name, "rb") as written:
            return safetensors.torch.load(written.read())


def dequantized(tensors, layer):
    codes, scales = tensors.pop(f"{layer}.codes"), tensors.pop(f"{layer}.scales")
    if codes.dtype == torch.int32:
        codes = (codes[..., None] >> 4 * torch.arange(8) & 15) - 8
    return (codes.reshape(*scales.shape, -1).float() * scales.float()[..., None]).flatten(1)


ids = transformers.AutoTokenizer.from_pretrained(source(MODEL))(PROMPT, return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(source(MODEL), dtype=torch.float32)
values = {"prompt": PROMPT}

with torch.no_grad():
    for bits in 4, 8:
        tensors = saved(bits)
        # The head is tied to this.
        model.model.embed_tokens.weight.copy_(dequantized(tensors, "embedder.token_embedding"))
        for index, block in enumerate(model.model.layers):
            for ours, theirs in LAYERS.items():
                block.get_submodule(theirs).weight.copy_(dequantized(tensors, f"decoder.blocks.{index}.{ours}"))
        assert not any(name.endswith(".codes") for name in tensors), "a quantised layer was not copied"
        tokens = model.generate(**ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        values[f"{bits} bits"] = tokens[0, ids.input_ids.shape[1] :].tolist()

write_json("quantization", values)
