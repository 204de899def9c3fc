"""Words for the command's reports."""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def printable(name: str) -> str:
    """Return a name as it is, or in quotes if it has control characters to spell out."""
    return name if name.isprintable() else repr(name)


def one_safe_line(text: str) -> str:
    """Return the text on one line, and with nothing that a terminal would obey."""
    return (
        text
        if text.isprintable()
        else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    )
