from outlast.cli.chat import ReplyPrinter
from outlast.inference.responses import TextDelta


def test_reasoning_goes_to_standard_error_and_control_characters_are_spelt_out(capsys):
    printer = ReplyPrinter()
    for delta in (TextDelta("Hm", ""), TextDelta("m.", "Ye"), TextDelta("", "s\x1b[2J")):
        printer.show(delta)
    printer.finish()
    assert capsys.readouterr() == ("Yes\\x1b[2J\n", "Hmm.\n")
