"""What other people might write: right by default, and wrong in one named way on request."""

import numpy as np
import torch


def plain(z, y, ridge, sample_weight=None, bug=None, inverse=False):
    m, d = z.shape
    w = np.ones(m, z.dtype) if sample_weight is None or bug == "weights ignored" else sample_weight
    w = w[:, None] ** (2 if bug == "weights squared" else 1)
    p = w / {"m-1": w.sum() - 1, "weights over m": m}.get(bug, w.sum())
    centring = np.ones_like(w) if bug == "plain means" else w
    z_mean, y_mean = ((centring * x).sum(axis=0) / centring.sum() for x in (z, y))
    if bug in ("uncentred", "penalised bias"):
        z_mean, y_mean = 0 * z_mean, 0 * y_mean
    z, y = z - z_mean, y - y_mean * (bug != "raw targets")
    if bug == "penalised bias":
        z = np.hstack([z, np.ones_like(w)])
    used = ridge * {"ridge unscaled": 1 / m, "ridge times m": m, "ridge doubled": 2}.get(bug, 1)
    kept = m - m % 32 if bug == "tail" and m > 32 else m
    gram = z[:kept].T @ (p * z)[:kept] + used * np.eye(z.shape[1], dtype=z.dtype)
    cross = z[:kept].T @ (p * y)[:kept]
    if bug == "half precision":
        gram = gram.astype(np.float16).astype(z.dtype)
    gram, cross = torch.tensor(gram), torch.tensor(cross)  # NumPy would solve in float64
    head = (gram.inverse() @ cross if inverse else torch.linalg.solve(gram, cross)).numpy()
    errors, weight = z @ head - y, head[:d]
    loss, penalty = np.sum(p * errors**2) / 2, ridge * np.sum(head**2) / 2
    grad = (p * errors) @ weight.T
    bias = head[d] if bug == "penalised bias" else y_mean - z_mean @ weight
    return {
        "value": {
            "no half": 2 * (loss + penalty),
            "no penalty": loss,
            "whole penalty": loss + 2 * penalty,
        }.get(bug, loss + penalty),
        "grad": {"sign": -grad, "no 1/m": m * grad, "column-major": grad.ravel("F")}.get(bug, grad),
        "weight": weight.T if bug == "transposed" else weight,
        "bias": y_mean if bug == "mean for bias" else bias,
    }


def autodiff(z, y, ridge, sample_weight=None, loss="squared", previous=None, prox=0.0, bug=None):
    z, y = torch.tensor(z, requires_grad=True), torch.tensor(y)
    (m, d), k = z.shape, y.shape[1]
    p = torch.ones(m, dtype=z.dtype) if sample_weight is None else torch.tensor(sample_weight)
    p, u = p / p.sum(), torch.cat([z, torch.ones_like(z[:, :1])], dim=1)
    start = torch.zeros(d + 1, k, dtype=z.dtype)
    if previous is not None:
        start = torch.tensor(np.vstack([previous.weight, previous.bias]))
    around = u @ start if bug == "unfrozen" else (u @ start).detach()
    if loss == "squared":
        losses, g = (around - y).square().sum(1) / 2, around - y
        h = torch.diag_embed(torch.ones_like(y))
    else:
        q = around.softmax(1)
        losses, g = -(y * q.log()).sum(1), q - y
        h = torch.diag_embed(q) - q[:, :, None] * q[:, None, :]
        h = torch.diag_embed(q * (1 - q)) if bug == "diagonal" else h
    is_weight = (torch.arange(d + 1) < d).to(z.dtype)[:, None]
    pull = prox * (is_weight if loss == "squared" else torch.ones_like(is_weight))
    hessian = torch.einsum("i,ia,ib,icf->acbf", p, u, u, h).reshape(-1, (d + 1) * k)
    hessian = hessian + torch.diag((ridge * is_weight + pull).repeat_interleave(k))
    offset = (h @ (u @ start - around)[..., None])[..., 0]
    slope = u.T @ (p[:, None] * (g + offset)) + ridge * is_weight * start
    head = start - torch.linalg.solve(hessian, slope.ravel()).reshape(d + 1, k)
    moved = u @ head - around
    model = losses + (moved * (g + (h @ moved[..., None])[..., 0] / 2)).sum(1)
    value = p @ model + (ridge * is_weight * head**2 + pull * (head - start) ** 2).sum() / 2
    value.backward()
    return {"value": value, "grad": z.grad, "weight": head[:d], "bias": head[d]}
