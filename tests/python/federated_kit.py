"""Models, data and training that the federated tests share."""

import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).double()


def data_of(client, samples=None):
    generator = torch.Generator().manual_seed(client)
    x = torch.randn(samples or 8 + 3 * client, 4, generator=generator).double() + client / 4
    return x, x[:, :2] * (1 + client)


def loss_of(model, client):
    x, y = data_of(client)
    return nn.functional.mse_loss(model(x), y)


def steps_of(client):
    return 2 + client % 3


LR = 0.02


def train(model, client):
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for _ in range(steps_of(client.id)):
        optimizer.zero_grad()
        loss_of(model, client.id).backward()
        optimizer.step()
    return len(data_of(client.id)[0])


def noisy_train(model, client):
    model[0].bias.data += torch.randn(6) / 10
    return train(model, client)


class Numbers(nn.Module):
    """Every element is `value`."""

    def __init__(self, value=0.0, length=3, dtype=torch.float64):
        super().__init__()
        self.w = nn.Parameter(torch.full((length,), float(value), dtype=dtype))

    @property
    def value(self):
        assert (self.w == self.w[0]).all()
        return self.w[0].item()


def add_one(model, client):
    model.w.data += 1
    return 1


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=tolerance, atol=tolerance)


def assert_all_equal(states):
    for state in states[1:]:
        assert_close(state, states[0], 0)
