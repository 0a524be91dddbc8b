"""`onceward init`. `make test-wheel` also runs the new project's commands, from a wheel."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from onceward.cli.common.output import CliError
from onceward.cli.init import init

PINS = Path(__file__).parents[2] / "layers/onceward/pins.txt"


def names(pins):
    return [line.partition("==")[0] for line in pins.read_text().splitlines()]


def test_a_new_projects_tests_pass(tmp_path):
    init(tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "3 passed" in done.stdout


def test_its_layer_pins_the_same_packages_as_ours(tmp_path):
    init(tmp_path)
    assert sorted(names(tmp_path / "layer/pins.txt")) == sorted(names(PINS))


@pytest.mark.parametrize(("folder", "stack"), [("2 my_Shop!", "my-Shop"), ("店", "points")])
def test_the_stack_is_named_after_the_folder(tmp_path, folder, stack):
    init(tmp_path / folder)
    config = tomllib.loads((tmp_path / folder / "samconfig.toml").read_text())
    assert config["default"]["global"]["parameters"]["stack_name"] == stack
    assert (tmp_path / folder / ".gitignore").is_file()


@pytest.mark.parametrize("name", ["template.yaml", "tests"])
def test_nothing_is_written_if_a_file_is_in_the_way(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CliError, match=f"{name} .* nothing was written"):
        init(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
