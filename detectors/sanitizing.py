"""Make user input safe to print or store: URLs without secrets, text without control codes."""

import re

# Up to the last @, since passwords are often pasted with an unescaped @, / or #.
USER_INFO = re.compile(r"([^/]*:.*|[^/]*)@", re.DOTALL)
FIRST_QUERY_VALUE = re.compile(r"/[^?]*\?[^=@]*=|\Z")
# Some cameras take their password in the path: /user=admin_password=x_channel=1
PATH_SECRET = re.compile(
    r"((?:pas|pw|psw|token|secret|key|auth|sig|session)\w*=)[^&;]*", re.IGNORECASE
)
NON_SECRET_PARAMETER_PATTERN = re.compile(
    r"(?:camera|channel|dl|download|fps|height|quality|rate|raw|resolution|subtype|width)"
    r"=(?:[\dx.]{1,9}|true|false)",
    re.IGNORECASE,
)
URL_IN_TEXT = re.compile(r"\b[a-z][a-z0-9+.-]{1,20}://\S+", re.IGNORECASE)
# C0 and C1 codes except tab and newline, bidirectional overrides, and XML's two noncharacters.
CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def split_user_info(url: str) -> tuple[str, str]:
    """Return the `user:password` of `url`, which may be empty, and the URL without it."""
    scheme, separator, remainder = url.partition("://")
    query = FIRST_QUERY_VALUE.search(remainder)  # an @ in a query value does not count
    if match := USER_INFO.match(remainder[: query.end()] if query else remainder):
        return match[1], scheme + separator + remainder[match.end() :]
    return "", url


def redact_url(url: str) -> str:
    """Return `url` without user info, and with `***` for each query value that may be a secret."""

    def redact_parameter(match: re.Match[str]) -> str:
        delimiter, parameter = match.groups()
        if not parameter or NON_SECRET_PARAMETER_PATTERN.fullmatch(parameter):
            return match[0]
        key, _, value = parameter.partition("=")
        return f"{delimiter}{key}=***" if value.strip("=") else f"{delimiter}***"

    path, *suffix = re.split(r"([?#])", split_user_info(url)[1], maxsplit=1)
    query = re.sub(r"([?&#])([^&]*)", redact_parameter, "".join(suffix))
    return PATH_SECRET.sub(r"\1***", path) + query


def escape_control_characters(text: str) -> str:
    r"""Return `text` with escapes such as `\x1b` for what a terminal executes or XML forbids."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def sanitize_message(message: str) -> str:
    """Return `message` with its URLs redacted and its control characters escaped."""
    return escape_control_characters(URL_IN_TEXT.sub(lambda match: redact_url(match[0]), message))
