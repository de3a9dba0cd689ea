from riva_kit.messages import deduplicate_messages, log_info, log_note


def test_only_notes_are_deduplicated_and_only_inside_the_block(capsys):
    with deduplicate_messages():
        for _ in range(2):
            log_note("a")
            log_info("b")
    log_note("a")
    assert capsys.readouterr().err == "note: a\nb\nb\nnote: a\n"
