"""Tells DynamoDB's complaints about a message's data from its complaints about anything else."""

from __future__ import annotations

import re

from botocore.exceptions import ClientError

from onceward._data import reasons
from onceward._data.error_codes import error_code
from onceward.errors import InvalidEffect, OncewardError, StoreError

# DynamoDB also reports a disabled KMS key, or a table with other keys than we were told, as a
# validation error. Someone can fix those, so only these known texts make a message poison.
_ABOUT_THE_DATA = re.compile(
    "size (to update )?has exceeded|size of (hashkey|all range keys)|cannot be larger than"
    "|number (over|under)flow|significant digits|incorrect (data|operand) type|nesting levels"
    "|empty (string|binary)|too many operators",
    re.IGNORECASE,
)


def error_of(code: str, text: str = "") -> OncewardError:
    if not code.startswith("Validation"):
        return StoreError(f"DynamoDB did not serve it: {code}")
    kind = InvalidEffect if _ABOUT_THE_DATA.search(text) else StoreError
    return kind(f"DynamoDB refused it: {reasons.of_dynamodb(text)}")


def request_error(error: Exception) -> OncewardError:
    details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
    return error_of(error_code(error), details.get("Message", ""))
