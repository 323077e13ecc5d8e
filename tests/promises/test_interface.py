"""A program written against a release keeps working. released.txt may only grow."""

import interface


def test_all_that_was_released_is_still_there():
    assert sorted(interface.released() - interface.current()) == []


def test_all_that_is_public_is_on_the_list():
    new = sorted(interface.current() - interface.released())
    assert new == [], f"if these are meant to last for ever, run: python {interface.__file__}"
