from infra.terminal import printable


def test_what_a_terminal_would_obey_is_spelt_out():
    assert printable("a\x1b[2J\r\x9b\u202e\ud83d\té\n") == "a\\x1b[2J\\r\\x9b\\u202e\\ud83d\té\n"
