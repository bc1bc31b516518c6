"""What is said of a file that is not valid YAML."""

from pathlib import Path

from graphmill.support.errors import InputError

# By what the parser says, or by what the file holds: slips that are hard to see, and their remedies.
_BY_CAUSE = {
    "'\\t'": "Indent with spaces",
    "escape": "Write a Windows path with slashes, or between single quotes",
    "unacceptable character": "Save it as plain text in UTF-8",
    "cannot start any token": "Put quotes around that value, or remove it",
}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()


def invalid_yaml(path: Path, content: bytes, error: Exception) -> InputError:
    mark, language = getattr(error, "problem_mark", None), "JSON" if path.suffix.lower() == ".json" else "YAML"
    cause = " ".join((getattr(error, "problem", None) or str(error).partition("\n")[0]).split())
    usual = (
        "Save it as UTF-8" if "codec" in cause else "Check the indentation, brackets and quotes there and just above"
    )
    if _NO_BREAK_SPACE in content:
        usual = "It has no-break spaces, as text from a web page does: replace them with plain ones"
    remedy = next((remedy for sign, remedy in _BY_CAUSE.items() if sign in cause), usual)
    return InputError(f"{path}{f', line {mark.line + 1}' if mark else ''}: is not valid {language}: {cause}. {remedy}.")
