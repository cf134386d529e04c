"""The commit protocol on each of the other back ends."""

import pytest

from tests.backends.conftest import *  # noqa: F403  Their servers, and `place`.
from tests.backends.conftest import _nginx, _no_credentials, _sftp  # noqa: F401
from tests.runs.support import identify, save_steps, state_for
from tfio import CheckpointManager, open_checkpoint
from tfio.checkpoint.runs.copying import plan_copy
from tfio.checkpoint.runs.discovery import find_runs
from tfio.fs.storage import Storage


@pytest.mark.parametrize("place", ["gcs", "azure", "sftp", "generic"], indirect=True)
def test_a_run_is_saved_overwritten_rotated_and_copied(place):
    storage = Storage(storage_options=place.options)
    run = CheckpointManager(place.at("a"), keep_last=2, storage_options=place.options)
    assert run.latest_step() is None
    save_steps(run, [1, 2, 3]).save(3, state_for(3, 1), overwrite=True)
    if place.url.startswith("gs:"):  # The emulator ignores the condition on an exclusive write.
        save_steps(run, [4])
    else:
        with pytest.raises(FileExistsError, match="another writer"), run.saving(4) as url:
            storage.write_bytes(f"{url}/file", b"x")
            save_steps(run, [4])
    assert (identify(run.restore(3)), identify(run.restore())) == ((3, 1), (4, 0))
    plan_copy(storage, place.at("a"), place.at("b")).carry_out(overwrite=False, on_copied=lambda _: None)
    found = [[saved.name for saved in each.saves] for each in find_runs(storage, place.url)]
    assert found == [["step-00000003", "step-00000004"]] * 2
    with open_checkpoint(place.at("b"), storage_options=place.options) as opened:
        assert opened["w"][0] == 40


def test_a_step_is_restored_from_a_web_server_that_cannot_list(on_nginx):
    save_steps(CheckpointManager(on_nginx.folder), [1])
    assert identify(CheckpointManager(on_nginx.url).restore(1)) == (1, 0)
