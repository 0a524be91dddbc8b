"""The variables that send a function to the local database, and away from any other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

VARIABLE = "ONCEWARD_LOCAL_DATABASE"  # the store uses this in place of its own `source`
# No server can listen here, because a socket's folder cannot be /dev/null.
NOWHERE = "postgresql:///no-local-database?host=/dev/null"

# SQLAlchemy's URLs may name a driver, as in postgresql+asyncpg://.
_SCHEME = re.compile(r"\s*(postgres(ql)?(\+\w+)?)://")
_KEYWORDS = re.compile(r"\s*\w+\s*=.*", re.DOTALL)
# libpq's own. A prefix of PG would also take variables such as PGP_KEY.
_LIBPQ = re.compile(
    "PG(HOST(ADDR)?|PORT|DATABASE|USER|PASS(WORD|FILE)|SERVICE(FILE)?|OPTIONS|APPNAME|TZ|GEQO"
    "|(SSL|GSS|KRB|REQUIRE).*|CHANNELBINDING|CONNECT_TIMEOUT|CLIENTENCODING|DATESTYLE|SYSCONFDIR"
    "|TARGETSESSIONATTRS|LOADBALANCEHOSTS|M..PROTOCOLVERSION)"
)


def url_of(user: str, password: str, host: str, port: int, database: str) -> str:
    login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
    place = f"[{host}]" if ":" in host else quote(host, safe="")
    return f"postgresql://{login}@{place}:{port}/{quote(database, safe='')}"


def parts_of(url: str) -> dict[str, str]:
    """The reverse of `url_of`, by libpq's keywords."""
    split = urlsplit(url)
    parts = {
        "user": split.username,
        "password": split.password,
        "host": split.hostname,
        "port": str(split.port),
        "dbname": split.path[1:],
    }
    return {keyword: unquote(part or "") for keyword, part in parts.items()}


def plain(address: str) -> str:
    """Without the name of a driver, which libpq would not understand."""
    scheme = _SCHEME.match(address)
    return f"postgresql://{address[scheme.end() :]}" if scheme else address


def replaced(variables: Mapping[str, str | None], url: str) -> dict[str, str]:
    """`url` for each variable that holds a PostgreSQL address, whatever its name."""
    found = {}
    for name, value in variables.items():
        if scheme := _SCHEME.match(value or ""):
            found[name] = scheme[1] + url.removeprefix("postgresql")
        elif value and re.search(r"(^|\s)dbname\s*=", value) and _KEYWORDS.fullmatch(value):
            found[name] = url
    return found


def naming(variables: Mapping[str, str | None], url: str) -> dict[str, str]:
    """`url` for those variables, for the customary one and for ours."""
    return {"DATABASE_URL": url, **replaced(variables, url), VARIABLE: url}


def without_libpq(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: None for name in variables if _LIBPQ.fullmatch(name)}


def pointing(variables: Mapping[str, str | None], url: str) -> dict[str, str | None]:
    """The changes to these variables that leave `url` as the only database that they name."""
    # If libpq's variables were only unset, it would fall back on the machine's own server.
    names = {"dbname": "DATABASE"}
    libpq = {f"PG{names.get(key, key.upper())}": part for key, part in parts_of(url).items()}
    return {**without_libpq(variables), **libpq, **naming(variables, url)}
