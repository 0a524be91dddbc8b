import pytest

from demo.__main__ import main
from tests.projects import copy_examples


def test_the_demo_passes_and_shows_its_dead_letter(capsys):
    assert main(["--transfers", "30"]) == 0

    assert "cents: Input should be greater than 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "right", "wrong", "check"),
    [
        ("transfers", ", floor=0", "", "the balances equal the independent calculation"),
        ("statements", "event_id()", "message_id()", "the statements equal the ledger"),
        ("orders", ": idempotency_key}", ": os.urandom(8).hex()}", "one charge was made"),
    ],
)
def test_the_demo_fails_for_a_broken_application(tmp_path, capsys, function, right, wrong, check):
    template = str(copy_examples(tmp_path))
    app = tmp_path / "functions" / function / "app.py"
    app.write_text(app.read_text().replace(right, wrong))

    assert main(["--transfers", "10", "--template", template]) == 1

    assert f"FAILED {check}" in capsys.readouterr().out
