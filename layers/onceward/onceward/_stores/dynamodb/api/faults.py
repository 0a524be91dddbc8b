"""DynamoDB's errors as ours.

None of them makes a message poison. DynamoDB refuses a message's data with the same code as a
disabled KMS key or a table with other keys, and someone can fix those.
"""

from __future__ import annotations

import re

from botocore.exceptions import ClientError

from onceward._aws.error_codes import error_code
from onceward.errors import OncewardError, StoreError

# From the first quote or bracket to the last, or to the end if the text was cut short.
_QUOTED = re.compile(r"""['"{\[](?:.*['"}\]]|.*)|(?<=[Vv]alue: ).+|(?<=Table: |index: )\S+""", re.S)


def without_values(text: str) -> str:
    """Its validation errors name a limit or an attribute, and some go on to quote a value."""
    return _QUOTED.sub("...", text)


def error_of(code: str, text: str = "") -> OncewardError:
    if not code.startswith("Validation"):
        return StoreError(f"DynamoDB did not serve it: {code}")
    return StoreError(f"DynamoDB refused it: {without_values(text)}")


def request_error(error: Exception) -> OncewardError:
    details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
    return error_of(error_code(error), details.get("Message", ""))
