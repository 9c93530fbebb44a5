"""The two ways in which a command ends early without a traceback."""

import re
from urllib.parse import unquote

EXIT_USER_ERROR = 2
EXIT_RETRY = 75  # EX_TEMPFAIL: the same command, run again, resumes.


class UserError(ValueError):
    """A mistake in a user's file or setting. The message is one line that names the cause."""


class PreemptedError(RuntimeError):
    """A signal asked the job to stop, and its work so far is saved."""


def describe_os_error(error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and error.errno is None:  # A bucket's, in API form.
        name = re.sub(r"^b/([^/]+)/o/", r"gs://\1/", unquote(str(error)))
        return f"{name}: No such file or directory"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
