import pytest

import tfio
from tests.data import shards
from tfio.data.shards import _expand, _name_count, find_shards
from tfio.fs.storage import Storage


@pytest.fixture(params=["local", "s3"])
def make(request, tmp_path):
    """Makes files, and returns a function from a pattern to the names that it finds."""
    store = request.getfixturevalue("store") if request.param == "s3" else None
    root = "s3://b/" if store else f"{tmp_path}/"

    def create(*names):
        for name in names:
            if store:
                store.put(f"b/{name}", b"x")
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(b"x")
        return lambda *urls: [
            e.url.removeprefix(root) for e in find_shards(Storage(), [root + url for url in urls])
        ]

    return create


def test_each_way_of_naming_files(make):
    find = make("a-08.x", "a-09.x", "a-10.x", "t-00000-of-00002", "t-00001-of-00002", "u-00000-of-00001.gz")
    assert find("a-*.x") == find("a-{08..10}.x") == find("a-??.x") == ["a-08.x", "a-09.x", "a-10.x"]
    assert find("a-{10,08}.x") == find("a-10.x", "a-08.x") == ["a-10.x", "a-08.x"]
    assert find("{a-1,u-}*") == ["a-10.x", "u-00000-of-00001.gz"]
    assert find("t@2") == ["t-00000-of-00002", "t-00001-of-00002"]
    assert find("u@1.gz") == ["u-00000-of-00001.gz"]


def test_markers_and_hidden_files_are_left_out(make):
    clutter = ["_SUCCESS", ".DS_Store", "._0.x", ".tfio-index/0.tfidx", "_temporary/0/1.x", "c/Thumbs.db"]
    find = make("d/0.x", "d/c/1.x", "d/_noise_/2.x", *(f"d/{name}" for name in clutter))
    assert find("d") == find("d/") == find("d/**") == ["d/0.x", "d/_noise_/2.x", "d/c/1.x"]
    assert find("d/*") == ["d/0.x"]
    assert find("d/_SUCCESS") == ["d/_SUCCESS"]


def test_a_hidden_folder_above_the_data_hides_nothing(make):
    find = make(".cache/d/0.x", ".cache/d/_SUCCESS")
    assert find(".cache/d") == find(".cache/d/*") == find(".cache/*/*") == [".cache/d/0.x"]


@pytest.mark.parametrize("name", ["a[1].x", "logo@2.png", "{a,b}.x", "open{.x", "d[1]/0.x"])
def test_a_name_that_looks_like_a_pattern_is_found(make, name):
    assert make(name)(name) == [name]


@pytest.mark.parametrize(
    ("pattern", "named"),
    [("z*", r"z\*"), ("a{0..2}", "a2"), ("a@2", "a-00000-of-00002"), ("e", "no data files")],
)
def test_what_matches_nothing_is_named(make, pattern, named):
    find = make("a0", "a1", "e/_SUCCESS")
    with pytest.raises(FileNotFoundError, match=named):
        find("a0", pattern)


def test_absurd_ranges_and_empty_lists_are_refused():
    for urls in ["a{0..99999999999}", "a@99999999999", "{0..9999}{0..9999}", "{x,{a,b}}" * 15, []]:
        with pytest.raises(ValueError, match=r"limit|empty"):
            find_shards(Storage(), urls)


@pytest.mark.parametrize(
    "pattern",
    ["{{1..50},{1..50}}", "a,{0..99..7}{c..a}", "{9..-3..-2}x{,y{1,2}}", "{a}{{1..3}}", "{X..c..2}"],
)
def test_names_are_counted_before_any_is_made(pattern):
    assert _name_count(pattern) == len(_expand(pattern))


def test_many_names_take_one_listing(store):
    urls = [store.put(f"b/d/{number:03d}.x", b"x") for number in range(50)]
    for given in (urls, "s3://b/d/{000..049}.x", "s3://b/d/*.x", "s3://b/d"):
        store.counts.clear()
        assert [entry.url for entry in find_shards(Storage(), given)] == urls
        assert store.counts["requests"] == 1


def test_each_pass_sees_the_files_as_they_are_then(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path / "old", [3, 3]))
    dataset = tfio.Dataset(url)
    assert (dataset.count(), shards.flat(dataset)) == (6, list(range(6)))
    shards.upload(store, shards.write(tmp_path / "new", [5, 3, 1]))
    assert (dataset.count(), shards.flat(dataset)) == (9, list(range(9)))


def test_a_pass_is_pinned_to_the_versions_at_its_start(store, tmp_path):
    dataset = tfio.Dataset(shards.upload(store, shards.write(tmp_path, [3, 3], "tar")))
    samples = iter(dataset)
    store.put("b/data/00001.tar", (tmp_path / "00000.tar").read_bytes())
    assert [shards.ids(next(samples)) for _ in range(3)] == [[0], [1], [2]]
    with pytest.raises(tfio.FileChangedError, match=r"00001\.tar"):
        next(samples)


def test_data_known_to_be_immutable_is_read_offline(store, tmp_path):
    url = shards.upload(store, shards.write(tmp_path, [3, 3]))
    config = {"cache": {"stat_max_age": "never"}}
    assert shards.flat(tfio.Dataset(url, config=config)) == list(range(6))
    store.counts.clear()
    assert shards.flat(tfio.Dataset(url, config=config)) == list(range(6))
    assert store.counts["requests"] == 0
