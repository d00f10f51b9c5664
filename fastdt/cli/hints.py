"""The library's advice names Python keywords, such as `rename=`. This adds a command's flags."""

import re
from typing import Any

_KEYWORD = re.compile(r"(?<![\w-])(\w+)=(?! in Python)")


def with_flags(message: str, command: Any, typed: list[str]) -> str:
    """Appends the flag for each keyword of `TrajectoryBuffer.load` that the message names.

    A flag that is already among the `typed` arguments is left out.
    """
    if not (keywords := dict.fromkeys(_KEYWORD.findall(message))):
        return message
    from fastdt.data.loading import OPTION_NAMES  # which most commands never need

    flags, hints = {flag.name: flag for flag in command.params}, []
    for name in (name for name in keywords if name in OPTION_NAMES):
        if flag := flags.get(name):
            if flag.opts[0] not in [argument.partition("=")[0] for argument in typed]:
                hints.append(" or ".join([*flag.opts, *flag.secondary_opts]))
        elif "data_option" in flags:
            hints.append(f"--data-option {name}=VALUE")
    return f"{message} (here, use {', '.join(hints)})" if hints else message
