"""Text that is typed in a terminal, or printed to one."""


def make_printable(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)


def expand_newlines(text: str) -> str:
    r"""Reads a typed `\n` as a newline."""
    return text.replace("\\n", "\n")
