import pytest


@pytest.mark.parametrize(
    "arguments", [["lss"], ["ls", "--nonsense"], ["stat"], ["data", "scan", "x", "--epochs", "z"]]
)
def test_a_usage_error_is_one_line(cli, arguments):
    done = cli(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)


def test_a_group_without_a_command_shows_its_help(cli):
    assert "flush" in cli("cache").err
