"""kernels.exs in PyTorch. Images and filters are channels_last, so permuting them moves nothing."""

import functools

import torch
import torch.nn.functional as F


@functools.cache
def destination(shape, device):
    return torch.empty(shape, device=device)


def copy(x):
    """Into the same memory each time, so that no page is faulted in."""
    return destination(x.shape, x.device).copy_(x)


add = torch.add


def add_each(*xs):
    return [x + x for x in xs]


gelu = F.gelu


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, scale, shift):
    return F.layer_norm(x, scale.shape, scale, shift)


def sum(x, axes):
    return x.sum(axes)


def transpose(x, axes):
    return x.permute(axes).contiguous()


def transpose_add(a, b):
    """A sum takes its first operand's layout, so this is one pass with a row-major result."""
    return (b + a.T).contiguous()


product = torch.matmul
batched_product = torch.bmm
integer_product = torch._int_mm


def codebook_product(x, codes, book):
    return x @ book[codes.int()].T


def stacked_product(x, codes):
    fields = torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1)
    return x @ fields.flatten(1).T.float()


def attention(q, k, v, mask=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


def conv(x, w, stride, bias=None):
    pad, groups = w.shape[0] // 2, x.shape[3] // w.shape[2]
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), bias, stride, pad, groups=groups)
    return y.permute(0, 2, 3, 1)


def conv_channels_first(x, w):
    return F.conv2d(x, w, padding=w.shape[2] // 2)


def conv_gradients(x, w, dy, stride):
    """What autograd calls. The others drop the unused forward pass, so this has none either."""
    pad, groups = w.shape[0] // 2, x.shape[3] // w.shape[2]
    tensors = dy.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)
    dx, dw, _ = torch.ops.aten.convolution_backward(
        *tensors, None, [stride] * 2, [pad] * 2, [1, 1], False, [0, 0], groups, [True, True, False]
    )
    return dx.permute(0, 2, 3, 1), dw.permute(2, 3, 1, 0)


def sort(x):
    return x.sort().values


def argsort(x):
    return x.argsort(dim=-1, stable=True)


top_k = torch.topk


def cumulative_sum(x, axis):
    return x.cumsum(axis)


def gather(table, indices):
    return table.index_select(0, indices)


def uniform(seed, size):
    return torch.rand(size, device=seed.device)


def normal(seed, size):
    return torch.randn(size, device=seed.device)


fft = torch.fft.fft
cholesky = torch.linalg.cholesky


def lu(x):
    return torch.linalg.lu_factor_ex(x).LU.triu()


def triangular_solve(a, b):
    return torch.linalg.solve_triangular(a, b, upper=False)


def qr(x):
    q, r = torch.linalg.qr(x)
    return q.abs(), r.abs()


def svd(x):
    return torch.linalg.svd(x, full_matrices=False)


def loop(x, a, b, steps):
    for _ in range(steps):
        x = torch.addcmul(b, x, a)
    return x
