"""A payment provider for the tests of calls."""

from pydantic import BaseModel


class Charge(BaseModel):
    cents: int
    key: str


class Provider:
    """It honours idempotency keys, and raises each of `errors` once, after taking the money."""

    def __init__(self):
        self.charges, self.refunds, self.requests, self.errors = {}, {}, 0, []

    def charge(self, cents, *, idempotency_key) -> Charge:
        self.requests += 1
        self.charges.setdefault(idempotency_key, cents)
        if self.errors:
            raise self.errors.pop()
        return Charge(cents=cents, key=idempotency_key)

    def refund(self, charge: Charge, *, idempotency_key):
        self.refunds.setdefault(idempotency_key, charge.key)

    @property
    def kept(self):
        assert len(set(self.refunds.values())) == len(self.refunds)
        return [cents for key, cents in self.charges.items() if key not in self.refunds.values()]
