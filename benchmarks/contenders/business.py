"""The messages and the business rule that every contender shares."""

from pydantic import BaseModel, PositiveInt


class Transfer(BaseModel):
    id: str
    source: str
    target: str
    cents: PositiveInt


class Payment(BaseModel):
    id: str
    account: str
    cents: PositiveInt


def order_status(statuses: list[str]) -> str:
    """An account may have three open orders."""
    return "open" if statuses.count("open") < 3 else "refused"


def after_purchase(balance: int, points: int, cents: int) -> tuple[int, int]:
    """Points pay up to a tenth of the price, and the rest earns more. So order matters."""
    redeemed = min(points, cents // 10)
    paid = cents - redeemed
    return balance - paid, points - redeemed + paid // 20
