"""global_step with a step of Steps, with two towers, and with a scaler."""

import copy
import itertools
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, dropout

import instep
from harness import expect, launch, run
from steps_kit import assert_same_bits, gradients_of, state_of

Pair = namedtuple("Pair", "images texts")
STRUCTURES = {
    "tuple": lambda images, texts: (images, texts),
    "named": Pair,
    "dict": lambda images, texts: {"images": images, "more": [texts, texts.argmax(1), images * 2]},
}


class Towers(nn.Module):
    def __init__(self, structure="tuple", between=tuple):
        super().__init__()
        torch.manual_seed(0)
        self.image = nn.Sequential(nn.Linear(3, 4), *between(), nn.Linear(4, 2))
        self.text, self.structure = nn.Linear(3, 2), structure
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, pairs):
        return STRUCTURES[self.structure](self.image(pairs[:, :3]), self.text(pairs[:, 3:]))

    def loss(self, embeddings):
        if self.structure == "dict":
            embeddings = embeddings["images"], embeddings["more"][0]
        images, texts = (
            (embeddings.images, embeddings.texts) if self.structure == "named" else embeddings
        )
        logits = images @ texts.T / self.temperature + self.text.bias.sum() * images[:, 0]
        return cross_entropy(logits, torch.arange(len(logits)).to(logits.device))


def pairs(count=23):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(1))


def test_any_structure_gets_one_processs_gradient_even_if_the_root_has_no_rows():
    def job():
        data = pairs(5).double()
        (step,) = instep.Steps(data, global_batch_size=5, micro_batch_size=3, shuffle=True)
        for structure, recompute, frozen, batches in itertools.product(
            STRUCTURES, (True, False), (True, False), (step, list(step))
        ):
            model = Towers(structure).double()
            model.image.requires_grad_(not frozen)
            (expected := (serial := copy.deepcopy(model)).loss(serial(data))).backward()
            loss = instep.global_step(model, batches, model.loss, root=2, recompute=recompute)
            assert loss == pytest.approx(expected.item(), rel=1e-12)
            torch.testing.assert_close(
                gradients_of(model), gradients_of(serial), rtol=0, atol=1e-12
            )

    run(job, 3)


def test_ranks_whose_encoders_return_other_structures_are_named():
    def job():
        model = Towers("dict" if instep.rank() else "tuple")
        instep.global_step(model, [([instep.rank()], pairs(1))], model.loss)

    expect(launch(job, 2), instep.MismatchError, [1], "returned output[0], output[1]")


def train(recompute, root=0, device="cpu"):
    model = Towers(between=lambda: [nn.BatchNorm1d(4), nn.Dropout()]).to(device)
    head = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.1, foreach=False)
    scaler, losses = torch.amp.GradScaler(device, enabled=device != "standin"), []
    torch.manual_seed(instep.rank())

    def head_loss(embeddings):
        return model.loss((head(embeddings[0]), dropout(embeddings[1])))

    on_device = lambda samples: torch.stack(samples).to(device)  # noqa: E731
    options = {"global_batch_size": 20, "micro_batch_size": 4, "collate_fn": on_device}
    steps = instep.Steps(pairs(), shuffle=True, **options)
    for step in itertools.chain(steps, steps):
        arguments = {"head": head, "root": root, "recompute": recompute, "scaler": scaler}
        losses.append(instep.global_step(model, step, head_loss, **arguments))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert model.image[1].num_batches_tracked.item() == head[1].num_batches_tracked.item() == 4
    return losses, state_of(model.cpu()), state_of(head.cpu())


def test_a_step_gives_the_same_bits_on_any_ranks_and_any_root():
    assert_same_bits(
        *run(train, 1, True),
        *run(train, 1, False),
        *run(train, 2, True, 1),
        *run(train, 3, False, hosts=2),
        *run(train, 6, True, 5),
    )


def test_a_step_on_a_device(rig):
    jobs = (run(train, ranks, True, 0, rig.device, backend=rig.backend) for ranks in (1, 2))
    assert_same_bits(*itertools.chain(*jobs))


def test_expect_holds_on_a_step_and_only_one_rank_may_ask_for_progress():
    def job():
        model, (step,) = Towers(), instep.Steps(pairs(5), global_batch_size=5, micro_batch_size=2)
        with pytest.raises(ValueError, match="expected"):
            instep.global_step(model, step, model.loss, expect=6)
        return instep.global_step(model, step, model.loss, expect=5, progress=instep.rank() == 1)

    assert_same_bits(*run(job, 1), *run(job, 2))


@pytest.mark.parametrize(("call", "most"), [("backward", 5), ("global_step", 12)])
def test_a_step_that_keeps_its_plan_makes_few_collectives(call, most):
    def job(count):
        model = nn.Sequential(nn.Linear(6, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 2))
        head = nn.Linear(2, 1)
        steps = instep.Steps(pairs(), global_batch_size=4, micro_batch_size=2, seed=0)
        for step in itertools.islice(steps, count):
            if call == "backward":
                step.backward(model, lambda batch: model(batch).mean())
            else:
                instep.global_step(model, step, lambda rows: head(rows).mean())
        instep.barrier() if instep.rank() else instep.gather(None)  # Its error counts the calls.

    errors = [str(launch(job, 2, count)[0].error) for count in (2, 3)]
    first, second = (int(error.split("at call ")[1].split()[0]) for error in errors)
    assert 0 < second - first <= most


def test_a_scaler_multiplies_the_gradient_and_not_the_loss():
    def job():
        plain, scaled = Towers(), Towers()
        batches = [([instep.rank()], pairs(2)[instep.rank()][None])]
        loss = instep.global_step(plain, batches, plain.loss)
        scaler = torch.amp.GradScaler("cpu", 8.0)
        assert instep.global_step(scaled, batches, scaled.loss, scaler=scaler) == loss
        assert torch.equal(scaled.text.weight.grad, 8 * plain.text.weight.grad)
        scaler.step(torch.optim.SGD(scaled.parameters(), 0.1))

    run(job, 2)


def test_a_failure_in_a_step_changes_nothing():
    def job():
        model = Towers(between=lambda: [nn.BatchNorm1d(4)])
        step = next(iter(instep.Steps(pairs(), global_batch_size=8, micro_batch_size=2)))
        instep.global_step(model, step, model.loss)
        before = copy.deepcopy(state_of(model))
        for failing in (2, 4):  # The first pass, and the replay.
            calls = itertools.count(1)
            hook = model.text.register_forward_hook(
                lambda *_, at=failing, calls=calls: (
                    {}["no"] if instep.rank() and next(calls) == at else None
                )
            )
            with pytest.raises(KeyError if instep.rank() else instep.RemoteError):
                instep.global_step(model, step, model.loss)
            hook.remove()
            assert_same_bits(state_of(model), before)

    run(job, 2)
