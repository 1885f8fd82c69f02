"""What the tests of Steps share."""

import torch
from torch.utils._pytree import tree_flatten


def gradients_of(model):
    """Dense copies, or None."""
    found = ((name, each.grad) for name, each in model.named_parameters())
    return {name: None if each is None else each.to_dense().clone() for name, each in found}


def state_of(model):
    return dict(model.state_dict()), gradients_of(model)


def _bits(value):
    """Unlike torch.equal, it tells the two zeros apart, and takes a NaN for itself."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.flatten())
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()


def assert_same_bits(first, *others):
    expected, structure = tree_flatten(first)
    assert others and expected
    for number, other in enumerate(others, 1):
        found, its_structure = tree_flatten(other)
        assert its_structure == structure
        pairs = enumerate(zip(found, expected, strict=True))
        differing = [at for at, (one, two) in pairs if _bits(one) != _bits(two)]
        assert not differing, f"result {number} differs from the first in the leaves {differing}"


def whole_state(model):
    """Collective. Its state and gradients, sharded or not, without a wrapper's names."""
    gradients = {f"{name}.grad": each.grad for name, each in model.named_parameters()}
    return {
        name.removeprefix("module."): each.full_tensor() if hasattr(each, "full_tensor") else each
        for name, each in (model.state_dict() | gradients).items()
    }
