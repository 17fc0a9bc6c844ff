"""training.exs in PyTorch."""

import torch
import torch.nn.functional as F

from kernels_torch import conv, layer_norm
from networks_torch import dense, step


def trains(function):
    function.trains = True
    return function


@trains
def gpt_step(params, velocity, ids, labels, heads):
    def predict(tokens, positions, blocks):
        x = transformer(F.embedding(ids, tokens) + positions, blocks, heads, is_causal=True)
        return F.linear(x.flatten(0, 1), tokens)

    return step(params, velocity, labels, predict)


@trains
def encoder_step(params, velocity, text, labels, heads):
    def predict(tokens, positions, blocks, head):
        x, mask = F.embedding(text[0], tokens) + positions, text[1][:, None, None] != 0
        return dense(transformer(x, blocks, heads, attn_mask=mask).mean(1), *head)

    return step(params, velocity, labels, predict)


@trains
def vit_step(params, velocity, images, labels, heads):
    def predict(patch, positions, blocks, head):
        x = patches(images, patch).flatten(1, 2)
        return dense(transformer(x + positions, blocks, heads).mean(1), *head)

    return step(params, velocity, labels, predict)


@trains
def resnet_step(params, velocity, images, labels):
    def predict(stem, stages, head):
        x = on_image(F.max_pool2d, F.silu(normed_conv(images, *stem, 2)), 3, 2, 1)
        for first, second, *third in stages:
            y = normed_conv(F.silu(normed_conv(x, *first, 1 + len(third))), *second)
            x = F.silu(y + (normed_conv(x, *third[0], 2) if third else x))
        return dense(x.mean((1, 2)), *head)

    return step(params, velocity, labels, predict)


@trains
def unet_step(params, velocity, images, labels):
    def unet(x, down, inner=None, up=None, joined=None):
        x = F.silu(normed_conv(x, *down))
        if inner is None:
            return x
        y = unet(on_image(F.avg_pool2d, x, 2), *inner)
        y = on_image(F.conv_transpose2d, y, up.flip(0, 1).permute(2, 3, 0, 1), None, 2)
        return F.silu(normed_conv(torch.cat([x, y], 3), *joined))

    def predict(levels, head):
        return dense(unet(images, *levels), *head).flatten(0, 2)

    return step(params, velocity, labels, predict)


@trains
def lstm_step(params, velocity, inputs, labels):
    def predict(w, u, head):
        zero = torch.zeros(1, inputs.shape[1], len(u))
        weights = [w[0].T.contiguous(), u.T.contiguous(), w[1], torch.zeros_like(w[1])]
        _, h, _ = torch.lstm(inputs, (zero, zero), weights, True, 1, 0.0, True, False, False)
        return dense(h[0], *head)

    return step(params, velocity, labels, predict)


def causal_attention(*operands):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), is_causal=True).transpose(1, 2)


@trains
def attention_gradients(q, k, v, dy, causal):
    heads = [x.requires_grad_().transpose(1, 2) for x in (q, k, v)]
    y = F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2)
    return torch.autograd.grad(y, (q, k, v), dy)


@trains
def patch_gradient(x, w, dy):
    return torch.autograd.grad(patches(x.requires_grad_(), w), x, dy)


@trains
def average_pool_gradient(x, dy, side):
    return torch.autograd.grad(on_image(F.avg_pool2d, x.requires_grad_(), side), x, dy)


@trains
def max_pool_gradient(x, dy):
    return torch.autograd.grad(on_image(F.max_pool2d, x.requires_grad_(), 3, 2, 1), x, dy)


@trains
def cholesky_gradient(a):
    a.requires_grad_()
    return torch.autograd.grad(torch.linalg.cholesky(a @ a.T + torch.eye(len(a))).sum(), a)


def transformer(x, blocks, heads, **masks):
    for first, q, k, v, out, second, up, down in blocks:
        y = layer_norm(x, *first)
        parts = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (dense(y, *q), y @ k, dense(y, *v))]
        x = x + dense(F.scaled_dot_product_attention(*parts, **masks).transpose(1, 2).flatten(2), *out)
        x = x + dense(F.gelu(dense(layer_norm(x, *second), *up)), *down)
    return x


def on_image(function, x, *arguments):
    return function(x.permute(0, 3, 1, 2), *arguments).permute(0, 2, 3, 1)


def patches(x, w):
    return on_image(F.conv2d, x, w.permute(3, 2, 0, 1), None, len(w))


def normed_conv(x, w, scale, shift, stride=1):
    return on_image(F.batch_norm, conv(x, w, stride), None, None, scale, shift, True)
