"""What `onceward serve` needs of a stack that stays up."""

from onceward import Consumer, Topic
from onceward.local.names import ACCOUNT, REGION
from onceward.local.services.moto_patches import dynamodb, sns, sqs

NEWS = Topic(f"arn:aws:sns:{REGION}:{ACCOUNT}:news")


def publisher():
    consumer = Consumer("test")

    @consumer.handler(key="id")
    def handle(message: dict, tx):
        tx.publish(NEWS, {"share": 6 // message["id"]})

    return consumer


def test_forgetting_leaves_no_history(onceward):
    stack = onceward(publisher(), NEWS, fifo=True)
    stack.send({"id": 1}, {"id": 2})
    stack.drain()
    stack.clock.advance(301)
    stack.forget()
    queue = sqs.backend().get_queue("local-queue.fifo")
    assert not (stack.invocations or stack.requests)
    assert not (queue.deleted_messages or queue._deduplicated or queue._offered)
    assert not dynamodb.backend().get_table("idempotency").stream_shard.items
    assert not sns.backend().topics[NEWS.arn].sent_notifications


def test_forgetting_neither_drops_nor_repeats_a_stream_record(onceward):
    stack = onceward(publisher(), NEWS)
    for number in (1, 2, 3):
        stack.send({"id": number})
        stack.deliver("test")
        stack.forget()  # the relay has read the earlier records, and not this one
        stack.drain()
        assert [each.json for each in stack.published(repeats=True)] == [{"share": 6 // number}]


def test_a_retry_can_be_hastened(onceward):
    stack = onceward(publisher(), NEWS)
    stack.send({"id": 0})
    stack.deliver()
    stack.clock.advance(2)
    assert stack.deliver() is None
    stack.hasten_retries(1)
    stack.clock.advance(2)
    assert stack.deliver().outcomes == ["failed"]
