"""The examples of docs/other-codebases.md."""

import re
from pathlib import Path

from support.twins import assert_same

PAGE = Path(__file__).parents[2] / "docs/other-codebases.md"


def assert_same_action_before_and_after(heading, **names):
    after = re.search(rf"### {heading}\n\n```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1]
    before, n_new_lines = re.subn(r".*# after\n", "", after)
    assert n_new_lines == 2
    actions = []
    for example in (before, after):
        exec(example, scope := dict(names))
        actions.append(scope["action"])
    assert_same(*actions)
