import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from demo.payments import PaymentServer


@pytest.fixture
def server():
    with PaymentServer() as server:
        yield server


def post(server, key, cents=5):
    body = json.dumps({"card_token": "tok_visa", "cents": cents})
    reply = urllib3.request("POST", server.url, body=body, headers={"Idempotency-Key": key})
    return reply.status, reply.json().get("charge_id")


def test_a_key_charges_once_and_a_new_key_charges_again(server):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(post, [server] * 8, "kkkkkkkk")) == {(201, "ch_1")}

    assert post(server, "other") == (201, "ch_2")
    assert list(urllib3.request("GET", server.url).json()) == ["ch_1", "ch_2"]


def test_bad_requests_charge_nothing(server):
    post(server, "k")

    assert post(server, "k", cents=6) == (409, None)
    assert post(server, "") == (400, None)
    assert post(server, "new", cents=-1) == (400, None)
    assert len(server.charges) == 1


def test_a_charge_is_refunded_once(server):
    def refund(charge_id, key):
        url = f"{server.url}/{charge_id}/refund"
        return urllib3.request("POST", url, headers={"Idempotency-Key": key}).status

    post(server, "k")

    assert [refund("ch_2", "r"), refund("ch_1", "k")] == [404, 409]
    assert [refund("ch_1", key) for key in ("r", "r", "other")] == [201, 201, 409]
    assert urllib3.request("GET", server.url).json()["ch_1"]["refunded"] is True
