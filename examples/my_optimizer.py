"""An optimizer of one's own. Test it with `lengthgen check examples/my_optimizer.py:Signum`."""

import torch


class Signum(torch.optim.Optimizer):
    """Moves each weight by the sign of its averaged gradient."""

    def __init__(self, groups, lr, momentum=0.9):  # further keywords are the study's options
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:  # each has a name and a weight_decay
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(average.sign(), alpha=group["lr"])
