"""Watches what this thread hands to torch's process groups."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.received, self.devices = 0, set()  # bytes, and where the buffers were

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":  # whose first argument is what they fill, or else send
            tensors = [each for each in tree_leaves(args[0]) if isinstance(each, Tensor)]
            self.devices |= {tensor.device for tensor in tensors}
            self.received += sum(t.nbytes for t in tensors if "send" not in operator.name())
        return operator(*args, **(kwargs or {}))
