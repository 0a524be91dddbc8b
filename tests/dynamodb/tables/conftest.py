import pytest


@pytest.fixture
def run(consume):
    """Runs each step as a message of one batch. Returns the stack and the invocation."""

    def start(table, seed, *steps, before=None, **settings):
        def handler(message: dict, tx):
            steps[message["id"]](tx)

        stack = consume(handler, table, **settings)
        stack.seed(table, *seed)
        if before:
            before(stack)
        stack.send(*({"id": n} for n in range(len(steps))))
        return stack, stack.deliver()

    return start
