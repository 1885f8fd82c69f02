"""Pickled loaders name only public classes, and those of earlier releases still load."""

import pickle
import pickletools
import sys

import pytest

import instep
from harness import command

NAMES = {
    "first": {
        "loader": "_loading._loader.Loader",
        "pass": "_loading._loader._Pass",
        "order": "_loading._steps.SamplerOrder",
        "sampler": "_loading._sampler.ShardSampler",
        "prepared": "_preparing._prepared.Prepared",
        "summary": "_preparing._entries.Summary",
    },
    "second": {
        "loader": "_data.loader.Loader",
        "pass": "_data.position.Pass",
        "order": "_data.batches.SamplerOrder",
        "sampler": "_data.shard_sampler.ShardSampler",
        "prepared": "_data.prepared.Prepared",
        "summary": "_data.entries.Summary",
        "steps": "_step.steps.Steps",
        "pool": "_comm.shared.Pool",
    },
}


class Former:
    """Pickles as an instance of a class that a release had, with these attributes."""

    def __init__(self, name, *arguments, **attributes):
        self.name, self.arguments, self.attributes = name, arguments, attributes

    def __reduce__(self):
        return new, (self.name, *self.arguments), self.attributes or None


def new(name, *arguments):
    module, _, kind = f"instep.{name}".rpartition(".")
    found = pickle.loads(f"c{module}\n{kind}\n.".encode())
    return found.__new__(found, *arguments)


def former_loader(names, kind, dataset, **own):
    start = Former(names["pass"], yielded=0, legs=[], order=None, weight=1.0, running=False)
    drawing = {"_seed": 0, "_generator": None, "_drawn": None, "_generator_before": None}
    order = Former(names["order"], _sampler=[3, 2, 1], **drawing)
    settings = {
        "_group": None,
        "_keys": None,
        "_shuffle": False,
        "_drop_last": False,
        "_seed": 0,
        "_epoch": 0,
    }
    state = dict(dataset=dataset, global_batch_size=3, _sampler=order, _arguments={}, **settings)
    return Former(names[kind], **state, _start=start, _latest=start, **own)


@pytest.mark.parametrize("release", NAMES)
def test_the_pickles_of_earlier_releases_load(release, tmp_path):
    names = NAMES[release]
    made = instep.prepare([1, 2], lambda source: [source, -source], cache=tmp_path, version=1)
    summaries = [Former(names["summary"], *each) for each in made._summaries]
    places = {"folder": made.folder, "counts": [2, 2], "_starts": [0, 2, 4], "_names": made._names}
    dataset = Former(
        names["prepared"], **places, _summaries=summaries, _sources="12", _allow_pickle=False
    )
    shards = {
        "dataset": dataset,
        "epoch": 0,
        "_shuffle": False,
        "_seed": 0,
        "_keys": None,
        "_group": None,
    }
    former = Former(names["sampler"], **shards), former_loader(names, "loader", dataset)
    sampler, loader = pickle.loads(pickle.dumps(former))
    assert list(sampler) == [0, 1, 2, 3]
    assert [batch.tolist() for batch, _ in loader] == [[-2, 2, -1]]
    if "steps" in names:
        own = {"micro_batch_size": 3, "_pool": Former(names["pool"])}
        steps = pickle.loads(pickle.dumps(former_loader(names, "steps", dataset, **own)))
        assert [step.ids.tolist() for step in steps] == [[3, 2, 1]]


def test_a_former_name_is_found_before_instep_is_imported():
    program = "import pickle; print(pickle.loads(b'cinstep._data.loader\\nLoader\\n.'))"
    assert command(sys.executable, "-c", program).stdout == "<class 'instep.Loader'>\n"


def test_todays_pickles_name_nothing_private():
    options = {"global_batch_size": 2, "sampler": [3, 2, 1, 0]}
    loader = instep.Loader(range(4), **options)
    next(iter(loader))
    made = loader, instep.Steps(range(4), micro_batch_size=1, **options), instep.ShardSampler([1])
    stream = pickle.dumps(made, protocol=2)
    named = {argument for code, argument, _ in pickletools.genops(stream) if code.name == "GLOBAL"}
    assert {each for each in named if "instep" in each} == {
        "instep Loader",
        "instep Steps",
        "instep ShardSampler",
    }
    assert pickle.loads(stream)[0].state_dict() == loader.state_dict()
