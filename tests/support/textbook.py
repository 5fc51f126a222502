"""Adam-mini and Muon as their papers write them, on whole tensors. Each group is one named parameter."""

import torch


def textbook_optimizer(name, groups, head_width):
    if name == "adamw":
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1)
    return Textbook(groups, {"lr": 0, "rule": name, "head_width": head_width})


class Textbook(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            [weights], name = group["params"], group["name"]
            state, gradient, mini = self.state[weights], weights.grad.double(), group["rule"] == "adam-mini"
            step = state["t"] = state.get("t", 0) + 1
            if not mini and name.startswith("layers") and weights.ndim == 2:
                state["m"] = 0.95 * state.get("m", 0) + gradient
                update = newton_schulz(gradient + 0.95 * state["m"]) * 0.2 * max(weights.shape) ** 0.5
            else:
                squares = block_means(name, gradient**2, group["head_width"]) if mini else gradient**2
                state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
                state["v"] = 0.95 * state.get("v", 0) + 0.05 * squares
                update = state["m"] / (1 - 0.9**step) / ((state["v"] / (1 - 0.95**step)).sqrt() + 1e-8)
            decay = 0 if mini and weights.ndim == 1 else 0.1
            weights -= group["lr"] * (update + decay * weights)


def block_means(name, squares, head_width):
    if name.endswith("bias"):
        return squares
    if "norm" in name:
        return squares.mean()
    rows = squares.mean(dim=1, keepdim=True)
    if "query" in name or "key" in name:
        return rows.view(-1, head_width).mean(dim=1).repeat_interleave(head_width)[:, None]
    return rows


def newton_schulz(matrix):
    """The iteration is an odd polynomial in each singular value, so this applies it to those."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right
