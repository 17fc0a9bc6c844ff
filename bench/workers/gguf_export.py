"""The GGUF file of a Llama of the Hugging Face hub, kept in the user's cache.

It has no vocabulary, since every side is given token ids. llama.cpp itself makes each narrower file.
"""

import ctypes
import hashlib
import importlib.metadata
import json
import os
import pathlib

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401, as it gives NumPy the type bfloat16
import numpy as np
import safetensors.numpy

FILE_TYPES = {
    "bf16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def exported(model, weights):
    """The file's path. Its name has a hash of what the export depends on."""
    folder = pathlib.Path(os.environ["REXLA_MODELS"], model)
    source = (folder / "model.safetensors").stat()
    versions = [importlib.metadata.version(name) for name in ("gguf", "llama-cpp-python")]
    key = hashlib.sha256(repr([source.st_size, source.st_mtime, versions, pathlib.Path(__file__).read_text()]).encode())
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    path = cache / "rexla" / "gguf" / model / f"{key.hexdigest()[:16]}-{weights}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        if weights == "f32":
            write(folder, partial)
        else:
            narrow(exported(model, "f32"), partial, FILE_TYPES[weights])
        partial.replace(path)
    return path


def write(folder, path):
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring features of a head, and transformers its two halves.
            half = len(tensor) // count // 2
            tensor = tensor[np.arange(len(tensor)).reshape(count, 2, half).transpose(0, 2, 1).ravel()]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.astype(np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def narrow(source, path, file_type):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = file_type
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)) != 0:
        raise RuntimeError(f"llama.cpp could not quantise {source}")
