"""Every fault at every AWS request of the template's functions leaves the same end state."""

import pytest

from demo.payments import PaymentServer

pytestmark = pytest.mark.slow


def transfer(transfer_id, source, target, cents):
    fields = {"transfer_id": transfer_id, "source": source, "target": target, "cents": cents}
    return {"type": "transfer", **fields}


def swept(report):
    assert report.missed == []
    return {(request.function, request.operation) for request in report.requests}


def test_transfers_reach_the_statements_through_the_relay_once(onceward):
    def scenario(stack):
        stack.seed("accounts", {"account_id": "ann", "balance": 100})
        stack.seed("accounts", {"account_id": "bob", "balance": 0})
        stack.send(
            {"type": "open", "account_id": "cy", "cents": 7},
            transfer("t1", "ann", "bob", 30),
            transfer("t2", "ann", "bob", 500),
            transfer("t3", "ann", "bob", 20),
            to="transfers",
        )
        stack.drain()
        assert [each["balance"] for each in stack.items("accounts")] == [50, 50, 7]
        assert [each["balance"] for each in stack.items("statements")] == [-50, 50, 7]
        assert stack.item("transfers", "t2")["status"] == "declined"

    report = onceward("template.yaml").check_exactly_once(scenario)
    assert swept(report) >= {
        ("TransfersFunction", "TransactWriteItems"),
        ("RelayFunction", "PublishBatch"),
        ("StatementsFunction", "TransactWriteItems"),
    }
    assert report.reordered == []


def test_an_order_is_charged_once_and_keeps_its_steps_in_order(onceward):
    with PaymentServer() as payments:

        def scenario(stack):
            payments.charges.clear()
            payments._answered.clear()
            stack.seed("stock", {"sku": "pen", "available": 5})
            stack.send(
                {"type": "placed", "order_id": "o1", "quantities": {"pen": 2}, "cents": 300},
                {"type": "paid", "order_id": "o1", "payment_id": "p1", "card_token": "tok"},
                {"type": "shipped", "order_id": "o1"},
                to="orders",
                group="o1",
            )
            stack.send(
                {"type": "placed", "order_id": "o2", "quantities": {"pen": 1}, "cents": 150},
                {"type": "cancelled", "order_id": "o2"},
                to="orders",
                group="o2",
            )
            stack.drain()
            assert [each["status"] for each in stack.items("orders")] == ["shipped", "cancelled"]
            assert stack.item("stock", "pen")["available"] == 3
            assert [charge.cents for charge in payments.charges.values()] == [300]

        stack = onceward("template.yaml", {"PaymentApiUrl": payments.url})
        report = stack.check_exactly_once(scenario, observe=lambda _: payments.charges)
    assert {operation for _, operation in swept(report)} >= {"PutItem", "BatchWriteItem"}
    assert report.reordered == []
