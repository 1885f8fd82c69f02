"""Each strategy against a plain serial version, on several numbers of ranks."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from harness import run
from instep.active._strategies import NAMES

SIZE, LABELLED, COUNT = 83, [0, 5, 40], 12


def outputs():
    """Logits of 3 passes, and embeddings. The last samples repeat earlier ones, to make ties."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(SIZE, 3, 5, generator=generator)
    logits[::7, :, 2] = -math.inf
    embeddings = torch.randn(SIZE, 19, generator=generator)
    logits[60:], embeddings[60:] = logits[10:33], embeddings[10:33]
    return logits, embeddings


def of_passes(strategy, logits):
    return {"bald": logits, "variance": logits[..., :2]}.get(strategy, logits[:, 0])


def last_logit(output):
    return output[0][:, -1]


def asked(folder, strategy, predict_fn, *, size=SIZE, labelled=LABELLED, count=COUNT, **options):
    """The ids that one query gives the oracle, in their order."""
    group, queries = options.pop("group", None), []
    loop = instep.active.Loop(
        range(size),
        budget=len(labelled) + count,
        per_round=count,
        journal=folder,
        oracle=lambda ids: queries.append(ids) or dict.fromkeys(ids, 0),
        strategy=strategy,
        seed=options.pop("seed", 3),
        initial=dict.fromkeys(labelled, 0),
        group=group,
        task=options.pop("task", "classification"),
        candidates=options.pop("candidates", None),
    )
    for round in loop:
        round.query(predict_fn, **options)
    (ids,) = instep.broadcast(queries, group=group)
    assert round.ids == sorted([*labelled, *ids])
    return ids


def every_strategy(folder, device="cpu", **options):
    logits, embeddings = (each.to(device) for each in outputs())
    return {
        strategy: asked(
            folder / str(number),
            strategy,
            lambda ids, s=strategy: (
                of_passes(s, logits)[ids],
                embeddings[ids],
            ),
            batch_size=4 + instep.world_size(),
            **options,
        )
        for number, strategy in enumerate([*NAMES, last_logit])
    }


def mixed(*keys):
    state = 0
    for key in keys:
        state = (state + (key + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def uniform(*keys):
    return ((mixed(*keys) >> 12) + 0.5) / 2**52


def serial():
    logits, embeddings = (each.double() for each in outputs())
    passes = logits.softmax(-1)
    p = passes[:, 0]
    free = [id for id in range(SIZE) if id not in LABELLED]

    def entropy(p):
        return torch.special.entr(p).sum(-1)

    def highest(scores):
        return sorted(free, key=lambda id: -round(float(scores[id]), 12))[:COUNT]

    def greedy(points, centres, worth):
        picked = []
        for step in range(COUNT):
            squares = (points[:, None] - points[centres + picked]).square().sum(-1).tolist()
            left = [id for id in free if id not in picked]
            picked.append(max(left, key=lambda id: worth(step, id, min(squares[id], default=0))))
        return picked

    residuals = p - nn.functional.one_hot(p.argmax(1), 5)
    gradients = (residuals[:, :, None] * embeddings[:, None]).flatten(1)

    def seeding(step, id, square):
        return (
            square / -math.log(1 - uniform(mixed(3, 1), step, id)) if step else gradients[id].norm()
        )

    first, second = p.topk(2).values.T
    return {
        "random": highest([uniform(3, 1, id) for id in range(SIZE)]),
        "least_confidence": highest(-first),
        "margin": highest(second - first),
        "entropy": highest(entropy(p)),
        "bald": highest(entropy(passes.mean(1)) - entropy(passes).mean(1)),
        "variance": highest(logits[..., :2].var(1).mean(1)),
        "coreset": greedy(embeddings, LABELLED, lambda step, id, square: square),
        "badge": greedy(gradients, [], seeding),
        last_logit: highest(logits[:, 0, -1]),
    }


def test_strategies_match_serial_versions_in_a_plain_process(tmp_path):
    assert every_strategy(tmp_path) == serial()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {"backend": "gloo"}), (2, {"backend": None}), (3, {"hosts": 2}), (5, {})],
    ids=str,
)
def test_strategies_match_serial_versions_on_any_ranks(tmp_path, ranks, options):
    assert run(every_strategy, ranks, tmp_path, **options) == [serial()] * ranks


def test_a_subgroup_selects_alone(tmp_path):
    def job():
        group = dist.new_group([1, 2])
        return every_strategy(tmp_path, group=group) if instep.rank() else None

    assert run(job, 3) == [None, serial(), serial()]


def test_outputs_may_be_on_a_device(tmp_path, rig):
    assert run(every_strategy, 2, tmp_path, rig.device, backend=rig.backend) == [serial()] * 2


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ids_are_the_pools_and_ties_go_to_the_lower(tmp_path, ranks):
    def job():
        def pick(name, scores, **options):
            return asked(
                tmp_path / name,
                lambda ids: [scores[id] for id in ids],
                torch.clone,
                size=5,
                **options,
            )

        assert pick("a", [9, 9, 0.1, 0.9, 0.2], labelled=[0, 1], count=1) == [3]
        assert pick("b", [0.1, 0.9, 0.9, 0.3, 0.8], labelled=[0], count=3) == [1, 2, 4]

    run(job, ranks)


def test_a_pool_smaller_than_the_group_runs_out(tmp_path):
    def job():
        for strategy in ("margin", "coreset", "badge", "random"):
            ids = asked(
                tmp_path / strategy,
                strategy,
                lambda ids: (torch.zeros(len(ids), 2), torch.ones(len(ids), 2, 2).half()),
                size=3,
                labelled=[1],
            )
            assert sorted(ids) == [0, 2]

    run(job, 4)


def test_random_selection_is_uniform_and_follows_the_seed(tmp_path):
    picks = [
        asked(tmp_path / str(seed), "random", None, size=4000, count=1000, seed=seed)
        for seed in (0, 1, -1)
    ]
    for ids in picks:
        assert torch.bincount(torch.tensor(ids) // 1000).sub(250).abs().max() < 50
    assert 200 < len(set(picks[0]) & set(picks[1])) < 300


def test_nan_is_named_on_every_rank_and_the_query_can_be_repeated(tmp_path, hosts):
    def job():
        logits, embeddings = outputs()
        logits[[70, 77], :, 1] = embeddings[[70, 77], 4] = math.nan
        for strategy in [*NAMES[1:], lambda output: output[1].sum(1)]:
            with pytest.raises(ValueError, match=r"sample 70 .*NaN"):
                asked(
                    tmp_path,
                    strategy,
                    lambda ids, s=strategy: (
                        of_passes(s, logits)[ids],
                        embeddings[ids],
                    ),
                )
        logits = outputs()[0]
        return asked(tmp_path, "margin", lambda ids: logits[ids, 0])

    assert run(job, 2, hosts=hosts) == [serial()["margin"]] * 2


def test_unusable_outputs_are_named(tmp_path):
    def ones(*shape):
        return lambda ids: torch.ones(len(ids), *shape)

    for strategy, predict_fn, message in [
        ("margin", None, "predict_fn must be callable"),
        ("margin", ones(1), "column of zeros"),
        ("margin", ones(3, 4), r"shape \(samples, classes\).* \[50, 3, 4\]"),
        ("margin", lambda ids: torch.ones(3, 4), r"shape \[3, 4\] for a batch of 50"),
        ("margin", lambda ids: {"logits": ids}, "must be a tensor, not dict"),
        ("bald", ones(4), r"\(samples, passes, classes\)"),
        ("coreset", ones(4), r"\(logits, embeddings\), not a Tensor"),
        ("coreset", lambda ids: (None, ones(len(ids))(ids)), "30 values for some .* 50"),
        (torch.clone, ones(2), "one score for each sample"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            asked(tmp_path, strategy, predict_fn, batch_size=50)


def test_bald_warns_if_dropout_is_off(tmp_path):
    model = nn.Dropout()

    def passes(ids):
        return model(torch.arange(4.0).expand(len(ids), 6, 4))

    with pytest.warns(UserWarning, match="dropout") as caught:
        assert asked(tmp_path / "off", "bald", passes, model=model, count=3) == [1, 2, 3]
    assert caught[0].filename == __file__
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert asked(tmp_path / "on", "bald", passes, model=model, eval=False, count=3) != [1, 2, 3]


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_tasks_and_probabilities_match_serial_versions(tmp_path, ranks):
    logits = torch.randn(SIZE, 3, 4, 5, 6, generator=torch.Generator().manual_seed(0)).double()
    free = [id for id in range(SIZE) if id not in LABELLED]

    def entropy(p):
        return torch.special.entr(p).sum(-1)

    masks, tags = logits[:, 0], logits[:, :, :, 0, 0]
    pixels, yes = logits.movedim(2, -1).softmax(-1), tags.sigmoid()
    either = torch.stack([yes, 1 - yes], -1)
    cases = [
        ("segmentation", "entropy", masks, entropy(pixels[:, 0])),
        ("segmentation", "entropy", masks.softmax(1), entropy(pixels[:, 0])),
        ("segmentation", "least_confidence", masks[:, :1], -masks[:, 0].abs().sigmoid()),
        ("segmentation", "bald", logits, entropy(pixels.mean(1)) - entropy(pixels).mean(1)),
        ("multilabel", "margin", tags[:, 0], -(2 * yes[:, 0] - 1).abs()),
        ("multilabel", "entropy", yes[:, 0], entropy(either[:, 0])),
        ("multilabel", "bald", tags, entropy(either.mean(1)) - entropy(either).mean(1)),
        ("regression", "variance", tags[..., 0], tags[..., 0].var(1, keepdim=True)),
        ("regression", "variance", logits, logits.var(1)),
        ("classification", "entropy", tags[:, 0].softmax(1), entropy(pixels[:, 0, 0, :1])),
    ]

    def job():
        for number, (task, strategy, output, scores) in enumerate(cases):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                options = {"task": task, "batch_size": 7}
                ids = asked(tmp_path / str(number), strategy, output.__getitem__, **options)
            means = scores.flatten(1).mean(1)
            assert ids == sorted(free, key=lambda id: -means[id])[:COUNT], (task, strategy)
            is_warned = any("probabilities" in str(each.message) for each in caught)
            assert is_warned == (instep.rank() == 0 and output.min() >= 0)

    run(job, ranks)


def test_a_strategy_that_does_not_suit_the_task_is_named(tmp_path):
    for task, strategy, message in [
        ("regression", "margin", "use variance"),
        ("regression", "variance", "at least two passes"),
        ("multilabel", "badge", 'badge is for "classification"'),
        ("segmentation", "entropy", r"\(samples, classes, \*space\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            asked(tmp_path / task, strategy, lambda ids: torch.ones(len(ids), 1), task=task)


@pytest.mark.parametrize("ranks", [1, 3])
def test_only_a_seeded_draw_of_candidates_is_scored(tmp_path, ranks):
    def job():
        scored = []
        ids = asked(tmp_path, torch.clone, lambda x: scored.extend(x.tolist()) or x, candidates=20)
        return ids, sorted(id for each in instep.all_gather(scored) for id in each)

    free = [id for id in range(SIZE) if id not in LABELLED]
    drawn = sorted(sorted(free, key=lambda id: -uniform(3, 1, id))[:20])
    assert run(job, ranks) == [(drawn[::-1][:COUNT], drawn)] * ranks
