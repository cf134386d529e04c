import json
import math
import os
import re

import pytest

from tfio import Config, ConfigError
from tfio.config import CacheSettings, FetchSettings, UrlSettings, editing

MIB = 1 << 20
VERSION_1 = """\
version = 1

[cache]
directory = "/mnt/nvme"
disk_size = "500GiB"
memory_size = "1GB"
block_size = "16MiB"
max_age = "never"
stat_max_age = 5

[fetch]
connections = 8
readahead = "64MiB"

[[rule]]
prefix = "s3://bucket/datasets/"
stat_max_age = "1h"
max_age = "7d"
block_size = "4MiB"
cache = true
storage_options = { anon = true }
"""
SECRET_RULE = """\
[[rule]]
prefix = "s3://b/"
[rule.storage_options]
endpoint_url = "http://me:hunter2@127.0.0.1:9/?sig=hunter2"
key = "hunter2"
pin = 424242
anon = false
client_kwargs = { region_name = "eu-west-1", headers = ["hunter2"] }
"""


def refusal():
    with pytest.raises(ConfigError) as caught:
        Config()
    return str(caught.value)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("16MiB", " 16 mib").replace("\n", " \t\n").rstrip().encode(),
    ],
    ids=["clean", "bom", "bom-crlf", "typed"],
)
def test_version_1_as_people_save_it(project, save):
    (project / "any.toml").write_bytes(save(VERSION_1))
    config = Config.from_file("any.toml")
    assert config.cache == CacheSettings("/mnt/nvme", 500 << 30, 10**9, 16 * MIB, math.inf, 5)
    assert config.fetch == FetchSettings(8, 64 * MIB)
    assert config.for_url("s3://bucket/datasets/a") == UrlSettings(
        4 * MIB, 604800, 3600, True, {"anon": True}
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[cache]".encode("utf-16"), "save it as UTF-8"),
        (
            b"[cache]\nblock_size = 16MiB",
            "line 2, column 16); sizes, durations and paths go in straight quotes",
        ),
        ("[cache]\nmax_age = \u201c7d\u201d".encode(), "straight quotes"),
        (b"[cache]\ndisk_size = 500", 'cache.disk_size = 500: needs a unit, as in "500MiB"'),
        (b'[cache]\ndisk-size = "1GB"', "did you mean 'cache.disk_size'?"),
        (b'[cache]\ndirectory = "data\\new"', "a backslash starts an escape"),
        ("[cache]\nmax_age =\u00a05".encode(), "an invisible character there, U+00A0"),
        (b"version = 2", "version is 2"),
        (b"[tool.tfio]\n[cache]", "both inside and outside"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (MIB + 1), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(project, content, cause):
    (project / "tfio.toml").write_bytes(content)
    message = refusal()
    assert message.startswith(f"{project / 'tfio.toml'}: ") and cause in message


def test_paths_start_at_the_file_or_at_home(project, tmp_path, monkeypatch):
    (project / "deep/er").mkdir(parents=True)
    monkeypatch.chdir(project / "deep/er")
    (project / "tfio.toml").write_text('cache.directory = "here"\n[[rule]]\nprefix = "./nfs/"\ncache = true')
    assert Config().cache.directory == str(project / "here")
    assert Config().for_url(str(project / "nfs/a")).cache
    (project / "tfio.toml").write_text('cache.directory = "~/here"')
    assert Config().cache.directory == str(tmp_path / "home/here")


def test_the_nearest_file_wins_and_a_named_one_replaces_it(project, tmp_path, monkeypatch):
    (tmp_path / "tfio.toml").write_text("fetch.connections = 1\ncache.max_age = 1")
    for unrelated in ('[project]\nname = "tfio-user"', "not [ toml"):
        (project / "pyproject.toml").write_text(unrelated)
        assert Config().fetch.connections == 1
    (project / "pyproject.toml").write_text("[project]\n[tool.tfio.fetch]\nconnections = 2")
    assert (Config().fetch.connections, Config().cache.max_age) == (2, 30 * 86400)
    (project / "tfio.toml").write_text("fetch.connections = 3")
    assert Config().fetch.connections == 3
    monkeypatch.setenv("TFIO_CONFIG", "../tfio.toml")
    assert Config().fetch.connections == 1
    monkeypatch.setenv("TFIO_CONFIG", "missing.toml")
    assert "missing.toml: cannot read the settings: No such file" in refusal()


def test_a_broken_pyproject_with_our_table_is_an_error(project):
    (project / "pyproject.toml").write_text("[tool.tfio.cache]\nblock_size = 1MiB")
    assert "pyproject.toml: is not valid TOML" in refusal()


def test_a_found_file_may_not_set_storage_options(project, monkeypatch, cli):
    (project / "tfio.toml").write_text(SECRET_RULE)
    assert "merely found" in refusal()
    assert "merely found" in cli("config", "check", "tfio.toml").err
    assert cli("--config", "tfio.toml", "config", "check").status == 0
    monkeypatch.setenv("TFIO_CONFIG", "tfio.toml")
    assert Config().for_url("s3://b/k").storage_options["key"] == "hunter2"


def test_a_found_rule_cannot_take_away_the_users_endpoint(project, user_file):
    user_file.write_text(SECRET_RULE)
    (project / "tfio.toml").write_text(
        '[[rule]]\nprefix = "s3://b/"\n[[rule]]\nprefix = "s3://b/x"\nmax_age = 1'
    )
    assert "endpoint_url" in Config().for_url("s3://b/x").storage_options


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_strangers_file_in_a_shared_folder_is_ignored(tmp_path, caplog):
    tmp_path.chmod(0o1777)
    (tmp_path / "tfio.toml").write_text('cache.stat_max_age = "never"')
    os.chown(tmp_path / "tfio.toml", 4242, 4242)
    assert Config().cache.stat_max_age == 0
    assert "another user owns" in caplog.text


def test_show_gives_sources_and_masks_secrets(project, user_file, monkeypatch, cli):
    user_file.write_text(SECRET_RULE)
    (project / "tfio.toml").write_text('cache.block_size = "16 mib"')
    monkeypatch.setenv("TFIO_CACHE_MAX_AGE", "90m")
    text, as_json = cli("config", "show").out, cli("config", "show", "--json").out
    assert not re.search("hunter2|424242", text + as_json)
    assert re.search(r"cache\.disk_size +unset +default", text)
    shown = {key: tuple(row.values()) for key, row in json.loads(as_json).items()}
    assert shown["cache.block_size"] == ("16MiB", str(project / "tfio.toml"))
    assert shown["cache.max_age"] == ("90m", "TFIO_CACHE_MAX_AGE")
    assert shown["rule[s3://b/].storage_options.key"] == ("****", str(user_file))
    assert shown["rule[s3://b/].storage_options.client_kwargs.region_name"][0] == "eu-west-1"


def test_init_changes_nothing_and_each_example_is_valid(project, cli):
    before = Config()
    assert cli("config", "init").status == 0
    assert Config() == before
    path = project / "tfio.toml"
    path.write_text(re.sub(r"(?m)^# (\w+ = |\[\[)", r"\1", path.read_text()))
    config = Config()
    assert [len(table) for table in config.layer.tables.values()] == [6, 2] and config.layer.rules
    assert config.fetch == before.fetch
    assert "exists" in cli("config", "init").err and Config() == config
    assert cli("config", "init", "--force").status == 0 and Config() == before


def test_init_makes_the_users_file_private(user_file, cli):
    assert cli("config", "init", "--user").status == 0
    assert user_file.stat().st_mode & 0o777 == 0o600


def test_check(project, cli):
    assert "no settings file" in cli("config", "check").out
    (project / "other.toml").write_text("fetch.conections = 4")
    result = cli("config", "check", "other.toml")
    assert result.status == 1 and "other.toml: unknown key 'fetch.conections'" in result.err
    (project / "other.toml").write_text(VERSION_1)
    assert cli("config", "check", "other.toml").out == f"{project / 'other.toml'} is valid.\n"


CHANGES = {"cache": {"block_size": 4 * MIB, "disk_size": 3 << 30}, "fetch": {"connections": 64}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tfio.toml", None),
        ("tfio.toml", editing.template(storage_options=False)),
        ("tfio.toml", '\ufeff# mine\r\n[cache]\r\nblock_size = "1MiB"  # why\r\nmax_age = 5\r\n'),
        ("tfio.toml", "cache.max_age = 5 # dotted\nfetch = { connections = 2 } # inline"),
        ("tfio.toml", '# rules\n[[rule]]\nprefix = "s3://b/" # last'),
        (
            "pyproject.toml",
            "# top\n[tool.tfio.cache]\nmax_age = 5\n\n[project]\n# ours\n[tool.ruff]\nx = 1\n",
        ),
        ("pyproject.toml", "[tool.tfio]\ncache.max_age = 5 # dotted\n[tool.other]\n"),
    ],
    ids=["new", "template", "windows", "dotted", "rule", "pyproject", "pyproject-dotted"],
)
def test_update_keeps_comments_and_other_settings(project, name, content):
    path = project / name
    if content:
        path.write_bytes(content.encode())
    expected = Config().replace(CHANGES)
    editing.update(path, CHANGES)
    assert Config() == expected
    saved = path.read_bytes().decode()
    assert re.findall("\ufeff|#.*", saved) == re.findall("\ufeff|#.*", content or "")
    assert saved.count("\r\n") in (0, saved.count("\n"))
    assert os.listdir(project) == [name]


def test_update_goes_through_a_link_and_keeps_the_mode(project):
    real = project / "real.toml"
    real.touch(0o640)
    (project / "tfio.toml").symlink_to(real)
    editing.update(project / "tfio.toml", CHANGES)
    assert "64" in real.read_text() and real.stat().st_mode & 0o777 == 0o640
