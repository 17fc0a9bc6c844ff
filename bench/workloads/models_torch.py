"""models.exs through transformers."""

import os

import torch
import transformers

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


class Forward(torch.nn.Module):
    """A network and the way to call it, as a module, since only modules can be exported."""

    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *inputs):
        return self.call(self.net, *inputs)


def load(kind, name, type, **options):
    dtype = torch.bfloat16 if type == "bf16" else torch.float32
    return kind.from_pretrained(os.path.join(os.environ["REXLA_MODELS"], name), dtype=dtype, **options).eval()


def encode(model, type):
    net = load(transformers.AutoModel, model, type, add_pooling_layer=False)
    return Forward(net, lambda net, ids, mask: net(ids, mask).last_hidden_state), None


def classify(model, type):
    net = load(transformers.AutoModelForImageClassification, model, type)
    net, dtype = net.to(memory_format=torch.channels_last), net.dtype
    return Forward(net, lambda net, pixels: net(pixels.permute(0, 3, 1, 2).to(dtype)).logits), None


def generate(model, type, tokens):
    net = load(transformers.AutoModelForCausalLM, model, type)
    net.generation_config.eos_token_id = None

    def new_tokens(ids, mask):
        all = net.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)
        return all[:, ids.shape[1] :]

    def logits(ids, mask):
        return net(ids, attention_mask=mask).logits

    return new_tokens, logits if type == "bf16" else None
