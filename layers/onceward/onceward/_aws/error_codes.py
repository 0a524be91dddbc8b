"""Apart from `reasons`, because the relay needs this and should not load Pydantic for it."""

from botocore.exceptions import ClientError


def error_code(error: BaseException) -> str:
    """A name for the error that holds no data."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code", "ClientError"))
    return type(error).__name__
