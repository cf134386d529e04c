import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "train_digits.py"


def test_the_digits_example_learns_from_s3_and_resumes(s3, monkeypatch, capsys):
    def run(url, *options):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, url, *options])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    (unbroken,) = run(f"{s3}/whole")
    assert float(unbroken.removeprefix("accuracy ")) > 0.94
    run(f"{s3}/broken", "--epochs", "3")
    assert run(f"{s3}/broken") == ["resuming after step 100, in epoch 2", unbroken]
