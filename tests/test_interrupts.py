"""Ctrl-C ends every command, whatever it waits for. The benchmarks time this."""

import sys

import pytest
import typer

from bench import interrupts
from bench.interrupts import COMMANDS
from tfio.cli import app


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    interrupts.make_inputs(folder, 10 << 20)
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_that_waits_ends_by_itself(store, inputs, tmp_path, monkeypatch, command):
    """Without the deadline, so it also holds for programs that make the same calls."""
    monkeypatch.setattr(interrupts, "TFIO", [sys.executable, "-c", "from tfio.cli import execute; execute()"])
    interrupts.lay_out(store, inputs, tmp_path)
    before = dict(store.objects)
    ending = interrupts.interrupt_waiting(command, COMMANDS[command], store, tmp_path)
    assert ending.status == 130
    assert "Traceback" not in ending.errors
    assert store.objects == before


def test_a_command_that_python_cannot_interrupt_is_ended(tmp_path, monkeypatch):
    program = """
import sqlite3, tfio.cli
endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
@tfio.cli.app.command()
def spin():
    sqlite3.connect("begun").execute(f"CREATE TABLE t AS {endless}")
tfio.cli.main()"""
    monkeypatch.setattr(interrupts, "TFIO", [sys.executable, "-c", program])
    ending = interrupts.interrupt("spin", tmp_path, lambda _: (tmp_path / "begun-journal").exists(), {})
    assert (ending.status, ending.errors) == (130, "")


def test_ctrl_c_runs_the_exit_hooks_but_skips_the_teardown(tmp_path, monkeypatch):
    program = """
import atexit, sys, threading, tfio.cli
class Slow:
    def __del__(self, wait=threading.Event().wait):
        wait()
slow = Slow()
@tfio.cli.app.command()
def idle():
    atexit.register(print, "hook", file=sys.stderr)
    open("begun", "w").close()
    while not threading.Event().wait(0.1):
        pass
tfio.cli.main()"""
    monkeypatch.setattr(interrupts, "TFIO", [sys.executable, "-c", program])
    ending = interrupts.interrupt("idle", tmp_path, lambda _: (tmp_path / "begun").exists(), {})
    assert (ending.status, ending.errors) == (130, "hook\n")


def test_no_command_is_left_out():
    def names(command):
        below = getattr(command, "commands", {})
        return [f"{name} {rest}" for name in below for rest in names(below[name]) or [""]]

    every = {name.strip() for name in names(typer.main.get_command(app))}
    missing = {name for name in every if not any(f"{c} ".startswith(f"{name} ") for c in COMMANDS)}
    assert missing == {"config init"}  # It waits for nothing.
