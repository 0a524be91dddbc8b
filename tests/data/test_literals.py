"""Which text may be logged because the program spells it."""

from onceward._core.reasons import is_literal

STEP = "reserve the " + "stock".upper()


class Steps:
    MAIL = "send the " + "mail".upper()


def test_constants_are_literal():
    assert is_literal("charge the card")
    assert all(is_literal(name) for name in ("first step", "second step"))
    assert is_literal(STEP)
    assert is_literal(Steps.MAIL)


def test_text_that_was_built_is_not():
    recipient = "someone@example.com".upper()
    assert not is_literal(recipient)
    assert not is_literal(f"mail {recipient}")
