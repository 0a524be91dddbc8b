from decimal import Decimal

import pytest

from onceward.cli.common.files import read_messages
from onceward.cli.common.output import CliError, safe, to_json

A, B = '{"id": "é\u2028", "amount": 10.50}', '{"amount": 0.1000000000000000000001}'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "m.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_messages(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n{B}",
        f"\ufeff\r\n  {A} \r\n\r\n{B}\r\n",
        f"{A}\r{B}\r",
        f"[{A},{B}]",
        f"[\n  {A} ,\n\t{B}\n]\n",
    ],
)
def test_bodies_are_kept_as_typed_however_the_file_is_laid_out(read, content):
    assert [entry.body for entry in read(content)] == [A, B]


def test_one_message_may_span_lines(read):
    [entry] = read('{\r\n  "amount": 10.50\r\n}\r\n')
    assert (entry.body, entry.value) == ('{\n  "amount": 10.50\n}', {"amount": Decimal("10.50")})


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (" \n", "holds no messages"),
        ("[]", "holds no messages"),
        ('{}\n\n{"a": 1\n{}', "line 3: not valid JSON"),
        ("[{},\n{},\n]", "line 3: not valid JSON: remove the comma"),
        ("// notes\n{}", "line 1: not valid JSON: JSON has no comments"),
        ("[{}\n{}]", "line 2: not valid JSON"),
        ("[{}", "line 1: not valid JSON"),
        ("{},\n{}", "line 1: unexpected ','"),
        ("[1]\n[2]", "line 2: more follows the array"),
        ('{}\n{"a": NaN}', "line 2: NaN is not"),
        ('{"a": 1, "a": 2}', "line 1: the field 'a' appears twice"),
        ("1e99999999999999999999", "line 1: a number is out of range"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (b'{}\n"caf\xe9"', "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, content, problem):
    with pytest.raises(CliError, match=problem):
        read(content)


def test_output_keeps_numbers_exact_and_escape_codes_harmless():
    assert to_json({"n": Decimal("0.10000000000000000001")}) == '{"n": 0.10000000000000000001}'
    assert safe("\x1b[2J[red]é\n") == "\\x1b[2J[red]é\\n"
