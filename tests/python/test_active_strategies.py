"""Each strategy against a plain serial version, on several numbers of ranks."""

import math
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from harness import run
from instep.active import _herding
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
        options.pop("pool", range(size)),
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

    def herding():
        order = sorted(free, key=lambda id: -uniform(3 ^ 1, 1, id))
        squares = (embeddings[:, None] - embeddings).square().sum(-1)
        likeness = (-squares / (0.2 * squares[free][:, free].mean())).exp()[free]
        weights, picked = (1 - first + second)[free], []

        def covered(id):
            return round(float(weights @ likeness[:, [*LABELLED, *picked, id]].amax(1)), 9)

        for _ in range(COUNT):
            picked.append(max((id for id in order if id not in picked), key=covered))
        return picked

    return {
        "random": highest([uniform(3, 1, id) for id in range(SIZE)]),
        "least_confidence": highest(-first),
        "margin": highest(second - first),
        "entropy": highest(entropy(p)),
        "bald": highest(entropy(passes.mean(1)) - entropy(passes).mean(1)),
        "variance": highest(logits[..., :2].var(1).mean(1)),
        "coreset": greedy(embeddings, LABELLED, lambda step, id, square: square),
        "badge": greedy(gradients, [], seeding),
        "herding": herding(),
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
        for strategy in ("margin", "coreset", "badge", "herding", "random"):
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
        ("margin", lambda ids: {"scores": ids}, "must be a tensor, not dict"),
        ("bald", ones(4), r"\(samples, passes, classes\)"),
        ("coreset", ones(4), r"\(logits, embeddings\), not a Tensor"),
        ("coreset", lambda ids: (None, ones(len(ids))(ids)), "30 values for some .* 50"),
        (torch.clone, ones(2), "one score for each sample"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            asked(tmp_path, strategy, predict_fn, batch_size=50)


def test_bald_is_refused_if_dropout_is_off(tmp_path):
    model = nn.Dropout()

    def passes(ids):
        return model(torch.arange(4.0).expand(len(ids), 6, 4))

    for strategy in ("bald", "variance"):
        with pytest.raises(ValueError, match="Is dropout off"):
            asked(tmp_path / "off", strategy, passes, model=model, count=3)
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


def test_a_model_that_is_equally_unsure_of_all_gets_a_random_draw(tmp_path):
    with pytest.warns(UserWarning, match="a random draw") as caught:
        ids = asked(tmp_path, "margin", lambda ids: torch.zeros(len(ids), 3))
    assert ids == serial()["random"] and caught[0].filename == __file__


def test_badge_picks_alike_from_probabilities(tmp_path):
    logits, embeddings = outputs()
    with pytest.warns(UserWarning, match="probabilities"):
        ids = asked(tmp_path, "badge", lambda ids: (logits[ids, 0].softmax(1), embeddings[ids]))
    assert ids == serial()["badge"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_copies_do_not_fill_a_query(tmp_path, ranks):
    generator = torch.Generator().manual_seed(0)
    pool, noise = torch.rand(2, 100, 3, 16, 16, generator=generator)
    pool[10:30], pool[30:50], pool[50:53] = pool[10], pool[30] + 0.02 * noise[30:50], pool[0]
    table = torch.randn(100, 12, generator=generator)
    table[:, 0] = 1e6 * (torch.arange(100) // 50)
    tokens = torch.randint(1, 999, [100, 500], generator=generator)
    tokens[10:15, 3:] = 0

    def picks(name, samples, count=5):
        def logits(batch):  # The lower the id, the less sure.
            return torch.stack([batch[0].float(), -batch[0]], 1)

        class Numbered(list):
            def __getitem__(self, id):
                return Sample(id, super().__getitem__(id))

        options = {"pool": Numbered(samples), "labelled": range(10), "count": count}
        collate = lambda some: [torch.tensor([each.id for each in some])]  # noqa: E731
        return asked(tmp_path / name, "margin", logits, collate_fn=collate, **options)

    def job():
        assert picks("images", pool) == picks("arrays", pool.numpy()) == [10, 30, 53, 54, 55]
        assert picks("texts", "abcdefghij" + "xxaxyy") == [10, 14, 11, 12, 13]
        assert picks("table", table) == picks("tokens", tokens) == [10, 11, 12, 13, 14]

    run(job, ranks)


class Sample(list):
    """Carries its id past the loop, which knows only its content."""

    def __init__(self, id, content):
        super().__init__([content])
        self.id = id

    def __reduce__(self):
        return list, (list(self),)


def test_herding_takes_typical_samples_first_and_large_queries_in_parts(tmp_path):
    points = torch.randn(SIZE, 2, generator=torch.Generator().manual_seed(0)) / 10
    points[:, 0] += 5 * (torch.arange(SIZE) % 4)
    points[7] = 9

    def job(count):
        options = {"budget": count, "per_round": count, "strategy": "herding", "first": "query"}
        journal = tmp_path / f"{count} on {instep.world_size()}"
        oracle = lambda ids: dict.fromkeys(ids, 0)  # noqa: E731
        for round in instep.active.Loop(points, journal=journal, oracle=oracle, **options):
            round.query(lambda batch: (torch.zeros(len(batch), 2), batch), batch_size=9)
        return round.ids

    assert sorted(id % 4 for id in job(4) if id != 7) == [0, 1, 2, 3]

    def in_parts():
        with patch.multiple(_herding, PICKS=4, COMPARED=20):
            return job(11)

    assert len(ids := in_parts()) == 11 and run(in_parts, 3) == [ids] * 3


def test_logits_of_many_sizes_are_scored_one_by_one(tmp_path):
    def logits(ids):
        return [torch.tensor([[0.0], [(id - 20.2) ** 2]]).expand(2, 1 + id % 5) for id in ids]

    options = {"task": "segmentation", "count": 3, "collate_fn": list}
    assert asked(tmp_path, "entropy", logits, **options) == [20, 21, 19]


@pytest.mark.slow
def test_transformers_models_are_taken_as_they_are(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    config = transformers.BertConfig(**sizes, num_labels=3, initializer_range=0.5)
    pool = [torch.randint(1, 99, [2 + id % 7]) for id in range(SIZE)]

    def padded(rows):
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    for task, kind in [("classification", "Sequence"), ("segmentation", "Token")]:
        model = getattr(transformers, f"BertFor{kind}Classification")(config).double().eval()
        alone = [model(each[None]).logits.detach().softmax(-1) for each in pool]
        entropies = [torch.special.entr(each).sum(-1).mean() for each in alone]
        best = sorted(set(range(SIZE)) - set(LABELLED), key=lambda id: -entropies[id])[:COUNT]
        options = {"pool": pool, "task": task, "collate_fn": padded}
        assert asked(tmp_path / task, "entropy", model, **options) == best
    with pytest.raises(TypeError, match="output_hidden_states=True"):
        asked(tmp_path / "none", "herding", model, **options)
    model.config.output_hidden_states = True
    picks = [asked(tmp_path / str(n), "coreset", model, batch_size=n, **options) for n in (1, 50)]
    assert picks[0] == picks[1]
