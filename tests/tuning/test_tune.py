import functools
import json
import random
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import tfio
from tests.tuning import jobs
from tests.tuning.jobs import KIB
from tfio.tuning import advice, probe, traces, visits
from tfio.tuning.advice import Disk
from tfio.tuning.replay import replay
from tfio_cache.trace import recorder_for

MIB = 1 << 20
ROOMY = Disk(1 << 30, 1 << 30)


@pytest.mark.parametrize(
    ("job", "block", "disk", "memory"),
    [
        (jobs.epochs, 32 * KIB, 2 * MIB, MIB),
        (jobs.epochs, 64 * KIB, 0, 2 * MIB),
        (jobs.skewed, 16 * KIB, MIB, 0),
        (jobs.skewed, 64 * KIB, 512 * KIB, 2 * MIB),
        (jobs.columns, 16 * KIB, 3 * MIB, MIB),
        (jobs.columns, 256 * KIB, 64 * MIB, 0),
    ],
)
def test_a_trace_predicts_a_run_with_other_settings(traced, cache_dir, job, block, disk, memory):
    trace = traced(job, block_bytes=100 * KIB, memory_bytes=memory)
    forecast = replay(trace, visits.visits_of(trace, block), disk)
    real = jobs.run(job, cache_dir, block_bytes=block, disk_bytes=disk, memory_bytes=memory)
    assert 0.1 < real.hit_rate < 0.9
    assert forecast.hit_rate == pytest.approx(real.hit_rate, abs=0.03)
    assert forecast.bytes_fetched == pytest.approx(real.bytes_fetched, rel=0.06)


@pytest.mark.parametrize("job", [jobs.epochs, functools.partial(jobs.skewed, reads=10_000)])
def test_a_sample_predicts_what_the_whole_does(traced, monkeypatch, job):
    trace = traced(job)
    trace.handles = [handle._replace(memory_bytes=0) for handle in trace.handles]
    monkeypatch.setattr(visits, "SAMPLE_STEPS", 100_000)
    whole = visits.visits_of(trace, KIB)
    monkeypatch.setattr(visits, "SAMPLE_STEPS", 1)
    sample = visits.visits_of(trace, KIB)
    assert whole.scale == 1 and sample.scale > 3 and sample.count == whole.count
    rates = [replay(trace, each, whole.working_set_bytes // 3).hit_rate for each in (whole, sample)]
    assert rates[0] == pytest.approx(rates[1], abs=0.015)


def synthetic(reads, *, file_bytes, scan=None, memory_bytes=0):
    """A trace of one handle's (offset, size) reads."""
    offset, size = np.array(reads).T
    zeros = np.zeros(len(reads), np.int64)
    files, handles = [traces.File("f", "", "v", file_bytes, True)], [traces.Handle(0, 0, memory_bytes, scan)]
    return traces.Trace(files, handles, np.arange(len(reads), dtype=float), zeros, zeros, offset, size)


def scattered(count, file_bytes):
    return synthetic(
        [(random.Random(n).randrange(file_bytes - 4096), 4096) for n in range(count)], file_bytes=file_bytes
    )


def advised(trace, disk=ROOMY, speeds=probe.TYPICAL):
    return advice.advise(trace, tfio.Config(), disk, speeds)


def test_a_huge_trace_is_replayed_in_miniature():
    found = visits.visits_of(synthetic([(0, 1 << 50)] * 3, file_bytes=1 << 50), 64 * KIB)
    assert found.count == 3 << 34 and len(found.steps) <= visits.SAMPLE_STEPS


def test_dense_reads_get_larger_blocks_and_sparse_ones_smaller():
    assert advised(scattered(400, 64 * MIB)).settings["cache"]["block_size"] > MIB
    assert advised(scattered(200, 1 << 40)).settings["cache"]["block_size"] < MIB


def test_the_disk_grows_to_the_data_but_not_past_its_room_and_never_shrinks():
    trace = synthetic([(0, 100 * MIB)] * 3, file_bytes=100 * MIB)
    assert advised(trace, Disk(10 * MIB, 1 << 30)).settings == {"cache": {"disk_size": 128 * MIB}}
    assert advised(trace).settings == {}
    cramped = advised(trace, Disk(10 * MIB, 90 * MIB))
    assert cramped.settings == {} and "larger disk" in cramped.notes[-1]
    assert "turn the disk tier on" in advised(trace, Disk(0, 0)).notes[-1]


@pytest.mark.parametrize(
    ("rates", "wanted"), [([2, 4, 8, 16, 17], 64), ([2, 4, 8, 9, 9], None), ([8, 8, 4, 2, 1], 8)]
)
def test_connections_change_only_for_a_clear_gain(rates, wanted):
    speeds = probe.Speeds(0.02, 1e8, dict(zip((8, 16, 32, 64, 128), (1e8 * r for r in rates), strict=True)))
    found = advised(synthetic([(0, MIB)], file_bytes=MIB), speeds=speeds)
    assert found.settings.get("fetch", {}).get("connections") == wanted


def test_trusting_signatures_is_suggested_but_never_set(traced):
    def job(cache):
        for _ in range(100):
            with jobs.opened(cache, "f", 10) as file:
                file.read(0, 10)

    found = advised(traced(job))
    assert found.settings == {} and "stat_max_age" in found.notes[-1]


@pytest.fixture
def job_trace(store, tmp_path, monkeypatch):
    """The trace of scattered reads from a store, in an empty project."""
    monkeypatch.chdir(tmp_path)
    url = store.put("b/k", bytes(16 * MIB))
    with monkeypatch.context() as patch:
        patch.setenv("TFIO_TRACE", str(tmp_path / "trace"))
        with tfio.open(url) as file:
            for offset in random.Random(0).sample(range(16 * MIB), 100):
                file.seek(offset)
                file.read(10)
    store.counts.clear()
    return tmp_path / "trace"


def test_the_probe_keeps_to_its_budget_and_past_the_cache(store, job_trace, cli):
    before = tfio.get_cache().stats()
    result = cli("tune", "--trace", job_trace, "--probe-budget", "72MiB", "--json")
    found = json.loads(result.out)["probe"]
    assert 60 * MIB < found["spent_bytes"] == store.counts["bytes_sent"] <= 72 * MIB
    assert list(found["bytes_per_second"]) == ["8", "16", "32", "64", "128"]
    assert "at most 72.0 MiB" in result.err and tfio.get_cache().stats() == before


def test_without_a_probe_there_is_still_advice(store, job_trace, cli):
    assert "a budget of at least 71 MiB" in cli("tune", "--trace", job_trace, "--probe-budget", "1MB").err
    assert not store.counts
    store.fault = lambda request: 403
    result = cli("tune", "--trace", job_trace)
    assert result.status == 0 and "not probed" in result.err and "cache.block_size" in result.out


def test_a_store_that_the_job_did_not_use_is_not_probed(store, job_trace):
    trace = traces.load(job_trace)
    trace.files = [file._replace(origin="another endpoint") for file in trace.files]
    with pytest.raises(OSError, match="storage options"):
        probe.probe(trace, tfio.Config(), 1 << 30)
    assert not store.counts


def test_report_plot_and_write(job_trace, cli, tmp_path):
    (tmp_path / "tfio.toml").write_text('# mine\n[cache]\nblock_size = "1MiB" # a guess\n')
    result = cli("tune", "--trace", job_trace, "--probe-budget", "0", "--write", "--plot", "chart.png")
    assert (
        "64KiB BLOCKS" in result.out and "100% |" in result.out and "Downloaded by cache size" in result.out
    )
    assert result.out.splitlines()[-1].startswith('  cache.block_size = "16MiB"  # the job waits for')
    assert (tmp_path / "tfio.toml").read_text() == '# mine\n[cache]\nblock_size = "16MiB" # a guess\n'
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "Keep the present settings" in cli("tune", "--trace", job_trace, "--probe-budget", "0").out


def test_a_command_is_run_and_its_status_kept(store, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    job = (
        f"import sys, tfio; tfio.open({store.put('b/k', bytes(100))!r}).read(); print(sys.argv); sys.exit(3)"
    )
    result = cli("tune", "--json", "--probe-budget=0", "--", sys.executable, "-c", job, "--write", "$HOME;")
    assert result.status == 3 and json.loads(result.out)["bytes_read"] == 100
    assert "['-c', '--write', '$HOME;']" in result.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["--", "true"], "no read went through the cache"),
        (["--", "./no-such-program"], "no-such-program"),
        (["--trace", "kept", "--", "touch", "ran"], "kept exists"),
        (["--trace", "kept"], "not a tfio trace"),
        (["--plot", "chart.txt", "--", "touch", "ran"], "image format"),
        (["--plot", "no/chart.png", "--", "touch", "ran"], "folder does not exist"),
        (["--probe-budget", "lots", "--", "touch", "ran"], "expected a size"),
    ],
)
def test_mistakes_are_caught_before_the_job_runs(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").write_text("mine")
    result = cli("tune", *arguments)
    assert result.status and message in result.err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "mine")]


def test_ctrl_c_keeps_the_trace_and_spares_the_job(cli, tmp_path, monkeypatch):
    started = []

    def interrupted(job):
        started.append(job)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        patch.setattr(subprocess.Popen, "wait", interrupted)
        result = cli("tune", "--", "true")
    (trace,) = tmp_path.iterdir()
    assert result.status == 130 and f"tfio tune --trace {trace}" in result.err
    assert started[0].wait() == 0


def test_a_dataset_that_fits_is_forecast_as_it_would_scan_a_smaller_cache(store, tmp_path, monkeypatch):
    for number in range(16):
        store.put(f"b/data/{number}.txt", (b"x" * 1023 + b"\n") * 256)

    def epochs(folder, disk_size):
        config = {"cache": {"directory": tmp_path / folder, "disk_size": disk_size, "block_size": 64 * KIB}}
        dataset = tfio.Dataset("s3://b/data", batch_size=256, config=config)
        assert [len(list(dataset)) for _ in range(4)] == [16] * 4
        return tfio.get_cache(config).stats().hit_rate

    real = epochs("small", 2 * MIB)
    monkeypatch.setenv("TFIO_TRACE", str(tmp_path / "trace"))
    epochs("large", 64 * MIB)
    recorder_for(str(tmp_path / "trace")).finish()
    trace = traces.load(tmp_path / "trace")
    assert real > 0.25
    assert replay(trace, visits.visits_of(trace, 64 * KIB), 2 * MIB).hit_rate == pytest.approx(real, abs=0.05)
