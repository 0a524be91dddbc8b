"""A contender's tables, and the audit of what it left in them and at the provider."""

from __future__ import annotations

from collections import Counter

from benchmarks.contenders.business import after_purchase
from benchmarks.gateway import Gateway, WrongResult
from benchmarks.model import Json
from benchmarks.provider import Provider
from benchmarks.workloads import OPENING

_ON_ACCOUNTS = ("transfers", "checkouts", "purchases")


class Books:
    """One contender's tables, and a one-at-a-time calculation of what they must end up holding."""

    def __init__(self, gateway: Gateway, owner: str, job: str, messages: list[Json]) -> None:
        self._gateway, self._owner, self._job = gateway, owner, job
        self.tables = {
            f"{kind.upper()}_TABLE": f"{owner}-{kind}"
            for kind in ("idempotency", "accounts", "entries")
        }
        # Accounts that no message names are left out: they would only slow the set-up.
        self._accounts: dict[str, Json] = {
            message[role]: {"account_id": message[role], "balance": OPENING, "points": 0}
            for message in messages
            for role in ("source", "target", "account")
            if role in message and job in _ON_ACCOUNTS
        }
        gateway.create_table(f"{owner}-idempotency", "id")
        gateway.create_table(f"{owner}-entries", "id")
        gateway.create_table(f"{owner}-accounts", "account_id", self._accounts.values())

    def audit(self, delivered: list[Json]) -> None:
        unique = {message["id"]: message for message in delivered}
        accounts = {name: dict(item) for name, item in self._accounts.items()}
        entries: dict[str, Json] = {}
        for key, message in unique.items():
            cents = message["cents"]
            if self._job not in _ON_ACCOUNTS:
                entries[key] = {"id": key, "account": message["account"], "cents": cents}
            elif self._job == "purchases":
                item = accounts[message["account"]]
                item["balance"], item["points"] = after_purchase(
                    item["balance"], item["points"], cents
                )
            elif cents > accounts[message["source"]]["balance"]:
                entries[key] = {"id": key, "declined": cents}
            else:
                accounts[message["source"]]["balance"] -= cents
                accounts[message["target"]]["balance"] += cents
        for kind, expected in (("accounts", accounts), ("entries", entries)):
            found = self._gateway.scan(f"{self._owner}-{kind}")
            if wrong := [key for key in found | expected if found.get(key) != expected.get(key)]:
                raise WrongResult(
                    f"{self._owner} left {len(wrong)} {kind} wrong, such as "
                    f"{found.get(wrong[0])} in place of {expected.get(wrong[0])}"
                )
        stored = self._gateway.scan(f"{self._owner}-idempotency")
        receipts = sum(not key.startswith("onceward:") and "#call" not in key for key in stored)
        if receipts != len(unique):
            raise WrongResult(f"{self._owner} left {receipts} receipts in place of {len(unique)}")

    def audit_charges(self, provider: Provider, delivered: list[Json]) -> None:
        """Nothing is killed here, so even a repeat under the same key is a fault."""
        payer = self.tables["IDEMPOTENCY_TABLE"]
        mine = [key for key, charge in provider.charges.items() if charge["payer"] == payer]
        charged = Counter((c["payment"], c["cents"]) for c in map(provider.charges.pop, mine))
        due = Counter({(message["id"], message["cents"]) for message in delivered})
        requests = provider.requests.pop(payer, 0)
        if charged != due or requests != len(due):
            raise WrongResult(
                f"{self._owner} made {len(mine)} charges in {requests} calls "
                f"for {len(due)} messages, {len(due - charged)} of which were not charged"
            )
