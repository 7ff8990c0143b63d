"""Stand-ins for the fused Adams of apex, Transformer Engine and DeepSpeed, which need a GPU.

Each keeps its state where and as its original does. The arithmetic is that of torch's AdamW, to the
bit, so an unbroken run of either is the oracle for a run that changes between them.
"""

import torch
from torch.optim import Optimizer


def adamw(weight, gradient, state, group, count):
    lr, (beta1, beta2), count = float(group["lr"]), group["betas"], int(count)
    gradient = gradient.to(state["exp_avg"].dtype)
    weight.mul_(1 - lr * group["weight_decay"])
    state["exp_avg"].lerp_(gradient, 1 - beta1)
    state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    denominator = (state["exp_avg_sq"].sqrt() / (1 - beta2**count) ** 0.5).add_(group["eps"])
    weight.addcdiv_(state["exp_avg"], denominator, value=-lr / (1 - beta1**count))


def moments(parameter, dtype=None):
    return {name: torch.zeros_like(parameter, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}


class CountsInGroups(Optimizer):
    def __init__(self, groups, lr, capturable=False, master_weights=False, **settings):
        rate = torch.tensor(lr) if capturable else lr
        defaults = {"bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
        super().__init__(groups, {"lr": rate, **defaults, "weight_decay": 0.01, **settings})
        self.capturable, self.master_weights = capturable, master_weights
        self.device = next(p for group in self.param_groups for p in group["params"]).device
        for group in self.param_groups if capturable else ():
            group["lr"] = group["lr"].to(self.device)

    def count(self, group):
        if "step" not in group:
            one = torch.tensor([1], dtype=torch.int32, device=self.device)
            group["step"] = one if self.capturable else 1
        else:
            group["step"] += 1
        if self.capturable and group["params"]:  # the kernels take nothing else
            assert (group["step"].dtype, group["step"].device) == (torch.int32, self.device)
        elif not self.capturable:
            assert (type(group["step"]), type(group["lr"])) == (int, float)

    def update(self, parameter, master, group):
        state = self.state[parameter]
        assert state["exp_avg"].dtype is state["exp_avg_sq"].dtype is torch.float32
        weight = parameter.float() if master is None else master
        adamw(weight, parameter.grad, state, group, group["step"])
        parameter.copy_(weight)


class Apex(CountsInGroups):
    """Its masters are copies from when it was built, and its state dict lacks them."""

    def __init__(self, groups, lr, **options):
        super().__init__(groups, lr, **options)
        self.param_groups_master = [
            {"params": [p.detach().clone().float() if self.master_weights else None for p in own]}
            for own in (group["params"] for group in self.param_groups)
        ]

    @torch.no_grad()
    def step(self, closure=None):
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=True):
            if group["params"]:
                self.count(group)
            for parameter, master in zip(group["params"], masters["params"], strict=True):
                if parameter.grad is not None:
                    if not self.state[parameter]:
                        self.state[parameter] = moments(parameter, torch.float32)
                    is_used = parameter.dtype is not torch.bfloat16
                    self.update(parameter, master if is_used else None, group)


class TransformerEngine(CountsInGroups):
    """It counts in empty groups too, and its state dict takes no slot but its own three."""

    def state_dict(self):
        saved = super().state_dict()
        return saved | {
            "state": {index: self._checked(own) for index, own in saved["state"].items()}
        }

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, own in state_dict["state"].items():
            self.state[parameters[index]] = {n: t.clone() for n, t in self._checked(own).items()}

    def _checked(self, state):
        dtypes = dict.fromkeys(("exp_avg", "exp_avg_sq", "master_param"), torch.float32)
        return {name: value.to(dtypes[name]) for name, value in state.items()}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            self.count(group)
            for parameter in group["params"]:
                if not (state := self.state[parameter]):
                    state |= moments(parameter, torch.float32)
                    if self.master_weights:
                        state["master_param"] = parameter.detach().clone().float()
                if parameter.grad is not None:
                    master = state["master_param"] if self.master_weights else None
                    self.update(parameter, master, group)


class DeepSpeedFused(CountsInGroups):
    """It leaves the group's count at 0, and counts for all in the group's last parameter."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in (each for each in self.param_groups if each["params"]):
            group.setdefault("step", 0)
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in (each for each in stepped if not self.state[each]):
                self.state[parameter] = {"step": group["step"], **moments(parameter)}
            last = self.state[stepped[-1]]
            last["step"] += 1
            assert type(last["step"]) is int
            for parameter in stepped:
                adamw(parameter, parameter.grad, self.state[parameter], group, last["step"])


class DeepSpeedCpu(CountsInGroups):
    def __init__(self, groups, lr):
        super().__init__(groups, lr, amsgrad=False)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter] = self.state[parameter] or moments(parameter)
                state["step"] = state.get("step", 0) + 1
                assert type(state["step"]) is int
                adamw(parameter, parameter.grad, state, group, state["step"])


def named(name, module, kind):
    return type(name, (kind,), {"__module__": module})


ApexAdam = named("FusedAdam", "apex.optimizers.fused_adam", Apex)
ApexLamb = named("FusedLAMB", "apex.optimizers.fused_lamb", Apex)  # only its state is like LAMB's
EngineAdam = named("FusedAdam", "transformer_engine.pytorch.optimizers", TransformerEngine)
DeepSpeedAdam = named("FusedAdam", "deepspeed.ops.adam.fused_adam", DeepSpeedFused)
DeepSpeedCpuAdam = named("DeepSpeedCPUAdam", "deepspeed.ops.adam.cpu_adam", DeepSpeedCpu)
CopiedAdam = named("FusedAdam", "project.optimizers", DeepSpeedFused)  # a copy in a user's code
