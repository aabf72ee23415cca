from jaxpt.utils.console import printable


def test_only_control_characters_are_spelt_out():
    ordinary = "Quoi\xa0?\tمی\u200cروم\u3000👩\u200d🔬\n"
    assert printable(ordinary) == ordinary
    assert printable("\x1b[2J\r\u202e") == r"\x1b[2J\r\u202e"
