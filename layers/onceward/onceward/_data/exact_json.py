"""JSON with exact numbers: read, written, and made canonical for hashing."""

from __future__ import annotations

import json
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

from boto3.dynamodb.types import Binary
from pydantic_core import to_json, to_jsonable_python

from onceward._data import values
from onceward.errors import InvalidMessage

MAX_DEPTH = 64
MAX_DIGITS = 400
_PLAIN = {str, int, bool, type(None)}
_TOO_DEEP = f"the body is nested deeper than {MAX_DEPTH} levels"
_BAD_NUMBER = f"the body holds a number that is not finite or has over {MAX_DIGITS} digits"


def _decimal(text: str) -> Decimal:
    number = Decimal(text)
    if len(text) > MAX_DIGITS or not number.is_finite() or abs(number.adjusted()) > MAX_DIGITS:
        raise ValueError
    return number


_decoder = json.JSONDecoder(parse_float=_decimal, parse_constant=_decimal)


def decode(text: str) -> Any:
    try:
        return _decoder.decode(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InvalidMessage(f"the body is not JSON: {error.msg} ({place})") from None
    except RecursionError:
        raise InvalidMessage(_TOO_DEEP) from None
    except (ValueError, ArithmeticError):
        raise InvalidMessage(_BAD_NUMBER) from None


def encode(value: Any) -> str:
    """Models are written by Pydantic's rules. In plain data, a Decimal stays a number."""
    if isinstance(value, str):  # unlike Pydantic's writer, this one takes any string
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, Mapping):
        pairs = (f"{encode(str(key))}:{encode(member)}" for key, member in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(encode, value))}]"
    return to_json(value, by_alias=True, inf_nan_mode="strings").decode()


def copy(value: Any) -> Any:
    """Of decoded JSON, several times quicker than deepcopy."""
    if type(value) is dict:
        return {key: copy(member) for key, member in value.items()}
    return [copy(member) for member in value] if type(value) is list else value


def canonical(value: Any, depth: int = 0) -> Any:
    """A copy that hashes alike for equal values: 10.5 and 10.50 are one number.

    Where it can, it is what `json.loads` gives, so hashes match those of the usual recipe.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Decimal | float):
        return _canonical_number(Decimal(str(value)))
    if depth >= MAX_DEPTH:
        raise InvalidMessage(_TOO_DEEP)
    if isinstance(value, list | tuple):
        return [canonical(member, depth + 1) for member in value]
    if (mapping := values.fields(value)) is not None:
        return {str(key): canonical(member, depth + 1) for key, member in mapping.items()}
    if isinstance(value, Set):
        return sorted((canonical(member, depth + 1) for member in value), key=repr)
    if hasattr(value, "get_secret_value"):  # masked, all secrets would hash alike
        return canonical(value.get_secret_value(), depth + 1)
    plain = bytes(value) if isinstance(value, Binary) else value
    return to_jsonable_python(plain, bytes_mode="hex")


def fits_floats(value: Any) -> bool:
    """Whether every number of this decoded JSON would survive being read as a float."""
    if isinstance(value, dict | list):
        return all(map(fits_floats, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Decimal) or Decimal(repr(float(value))) == value


def _canonical_number(number: Decimal) -> int | float | str:
    if not number.is_finite() or abs(number.adjusted()) > MAX_DIGITS:
        return str(number)
    if number == number.to_integral_value():
        return int(number)
    if Decimal(repr(nearest := float(number))) == number:
        return nearest
    return str(number.normalize(values.EXACT))
