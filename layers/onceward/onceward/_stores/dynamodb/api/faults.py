"""DynamoDB's errors as ours.

None of them makes a message poison. DynamoDB refuses a message's data with the same code as a
disabled KMS key or a table with other keys, and someone can fix those.
"""

from __future__ import annotations

from botocore.exceptions import ClientError

from onceward._aws.error_codes import error_code
from onceward._core import reasons
from onceward.errors import OncewardError, StoreError


def error_of(code: str, text: str = "") -> OncewardError:
    if not code.startswith("Validation"):
        return StoreError(f"DynamoDB did not serve it: {code}")
    return StoreError(f"DynamoDB refused it: {reasons.of_dynamodb(text)}")


def request_error(error: Exception) -> OncewardError:
    details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
    return error_of(error_code(error), details.get("Message", ""))
