from collections import Counter
from itertools import islice

import pytest

import tfio
from tests.data import shards
from tests.data.shards import batches, dataset, flat, saved


@pytest.fixture
def make(tmp_path):
    """A mix of the numbers below 400 and, from a dataset of another format, 1000 to 1019."""
    web = shards.write(tmp_path / "web", [200, 200])
    code = shards.write(tmp_path / "code", [12, 8], "tfrecord")

    def mixed(weights=(0.8, 0.2), each=None, **options):
        each = {"shuffle": True, **(each or {})}
        offset = dataset(code, **each).map(
            lambda s, rng: {"id": s["id"] + 1000, "noise": rng.random()}, rng=True
        )
        return tfio.mix([dataset(web, **each), offset], weights, **options)

    return mixed


def test_datasets_are_drawn_by_weight_until_each_has_been_seen(make):
    drawn = Counter(flat(make()))
    assert [drawn[number] for number in range(400)] == [1] * 400
    repeats = [drawn[number] for number in range(1000, 1020)]
    assert 75 < sum(repeats) < 125
    assert max(repeats) - min(repeats) <= 1


def test_a_mix_can_end_with_the_first_dataset_or_never(make):
    first = flat(make(until="first"))
    assert len(set(first)) == len(first) < 200
    assert set(first) > set(range(1000, 1020))
    endless = flat(islice(make((3, 1), until="forever"), 5000))
    assert sum(number < 1000 for number in endless) / 5000 == pytest.approx(0.75, abs=0.02)
    assert sorted(flat(make((1, 0)))) == list(range(400))


def test_the_draws_follow_from_seed_and_epoch(make):
    mixed = make()
    first, second = flat(mixed), flat(mixed)
    assert flat(make()) == first
    sources = [
        tuple(number < 1000 for number in order[:300]) for order in (first, second, flat(make(seed=1)))
    ]
    assert len(set(sources)) == 3


def test_batches_are_mixed_samples_or_the_datasets_own(make):
    assert flat(make(batch_size=16)) == flat(make())
    whole = batches(make(each={"batch_size": 4}))
    assert {len({number < 1000 for number in batch}) for batch in whole} == {1}


def test_ranks_take_as_many_steps_and_share_no_sample(make):
    one, other = (batches(make(each={"rank": rank, "world_size": 2}, batch_size=8)) for rank in range(2))
    assert list(map(len, one)) == list(map(len, other))
    assert not {number for batch in one for number in batch} & {number for batch in other for number in batch}


@pytest.mark.parametrize(
    "options", [{"batch_size": 32}, {"each": {"batch_size": 7}}, {"batch_size": 9, "until": "first"}], ids=str
)
def test_a_mix_resumes_exactly(make, options):
    def content(batch):
        return shards.ids(batch), repr(batch.get("noise"))

    mixed = make(**options)
    mixed.set_epoch(1)
    run = [(content(batch), saved(mixed)) for batch in mixed]
    for done in [*range(0, len(run), 5), len(run) - 1]:
        later = make(**options)
        later.load_state_dict(run[done][1])
        assert [content(batch) for batch in later] == [batch for batch, _ in run[done + 1 :]]
        assert later.epoch == 2


def test_a_state_of_another_mix_is_refused(make, tmp_path):
    state = saved(make())
    for other in (make((0.5, 0.5)), make(each={"seed": 1}), dataset(tmp_path / "web")):
        with pytest.raises(ValueError, match="state"):
            other.load_state_dict(state)
    shards.write(tmp_path / "code", [3], "tfrecord")
    with pytest.raises(ValueError, match="other files"):
        make().load_state_dict(state)


def test_bad_mixes_are_refused(make, tmp_path):
    for weights in ([1], [1, -1], [0, 0], [1, float("nan")]):
        with pytest.raises(ValueError, match="weights"):
            make(weights)
    with pytest.raises(ValueError, match="batch_size"):
        make(each={"batch_size": 2}, batch_size=2)
    with pytest.raises(TypeError, match="list of"):
        tfio.mix(["s3://b/data"])
    empty = dataset(shards.write(tmp_path / "empty", [0], "tfrecord"))
    with pytest.raises(ValueError, match="gives nothing"):
        list(tfio.mix([dataset(tmp_path / "web"), empty]))
